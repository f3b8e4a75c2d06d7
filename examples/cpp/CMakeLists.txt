# Builds main.cpp against the kernel that emit_kernel.py exports:
#   python examples/emit_kernel.py out
#   cmake -S examples/cpp -B build/kernel -Dsoftsign_conv_DIR="$PWD/out" && cmake --build build/kernel
cmake_minimum_required(VERSION 3.19)
project(kernel CXX)

find_package(softsign_conv REQUIRED)

add_executable(kernel main.cpp)
target_compile_features(kernel PRIVATE cxx_std_17)
target_link_libraries(kernel PRIVATE softsign_conv::softsign_conv)
