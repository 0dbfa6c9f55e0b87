cmake_minimum_required(VERSION 3.25)
project(gatherops_c_example LANGUAGES C)

find_package(gatherops REQUIRED)
add_executable(sparse_conv_example sparse_conv.c)
target_link_libraries(sparse_conv_example PRIVATE gatherops::shared)
