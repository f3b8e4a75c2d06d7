# Builds classify.c against an export directory, here `out`:
#   cmake -S examples/c -B build/classify -Dmodel_DIR="$PWD/out" && cmake --build build/classify
cmake_minimum_required(VERSION 3.19)
project(classify C)

find_package(model REQUIRED)

add_executable(classify classify.c)
target_link_libraries(classify PRIVATE model::model)
