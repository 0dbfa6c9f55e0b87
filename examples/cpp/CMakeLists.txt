cmake_minimum_required(VERSION 3.25)
project(gatherops_example LANGUAGES CXX)

find_package(gatherops REQUIRED)
add_executable(deform_attn_example deform_attn.cc)
target_link_libraries(deform_attn_example PRIVATE gatherops::gatherops)
