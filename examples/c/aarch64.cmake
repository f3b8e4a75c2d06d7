# Cross-compiles static AArch64 programs with the compiler that stridec installs. Export with
# `--target aarch64-neon --libc musl`, activate stridec's environment, and give CMake
#   -DCMAKE_TOOLCHAIN_FILE=aarch64.cmake
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER python-zig cc -target aarch64-linux-musl -O2 -s)
