cmake_minimum_required(VERSION 3.25)
project(gatherops VERSION 0.1.0 LANGUAGES CXX)

option(GATHEROPS_PYTHON "Build the Python module" OFF)
option(GATHEROPS_TESTS "Build the C++ tests" OFF)
option(GATHEROPS_WERROR "Treat warnings as errors" OFF)
set(GATHEROPS_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(GATHEROPS_GOOGLETEST_SOURCE "" CACHE PATH "Build GoogleTest from this source folder")
set(GATHEROPS_DOWNLOAD_DIR "${PROJECT_BINARY_DIR}/downloads" CACHE PATH "For fetched dependencies")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(GATHEROPS_SANITIZE)
  add_compile_options(-fsanitize=${GATHEROPS_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${GATHEROPS_SANITIZE})
endif()

include(cmake/Cuda.cmake)
include(cmake/Dependencies.cmake)
find_package(Threads REQUIRED)
gatherops_find_highway(highway_headers)

# For every target that sees the private headers.
function(gatherops_internal target)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src"
                                               "${PROJECT_SOURCE_DIR}/include")
  target_include_directories(${target} SYSTEM PRIVATE ${highway_headers})
  # Kernels fuse where they say so. Were the compiler to choose, two instantiations of one sum could
  # round differently, and results would depend on the thread count.
  target_compile_options(${target} PRIVATE -ffp-contract=off -Wall -Wextra -Wshadow -Wno-psabi
                         -Werror=switch $<$<BOOL:${GATHEROPS_WERROR}>:-Werror>)
endfunction()

# All but the CUDA back end, of which there are three: real, absent, and emulated for the tests.
add_library(gatherops_host OBJECT
  src/frontend/checker.cc
  src/core/element.cc
  src/core/new_tensor.cc
  src/frontend/overlap.cc
  src/core/parallel.cc
  src/core/scratch.cc
  src/core/tensor.cc
  src/core/thread_pool.cc
  src/cuda/queue.cc
  src/simd/backends.cc
  src/ops/attention/attention.cc
  src/ops/attention/cpu/attention.cc
  src/ops/attention/cpu/mask.cc
  src/ops/attention/cpu/plan.cc
  src/ops/attention/merge_attention.cc
  src/ops/attention/reference.cc
  src/ops/attention/sequences.cc
  src/ops/attention/write_kv_cache.cc
  src/ops/deform_attn/cpu/forward.cc
  src/ops/deform_attn/cpu/plan.cc
  src/ops/deform_attn/cpu/point_gradients.cc
  src/ops/deform_attn/cpu/value_gradient.cc
  src/ops/deform_attn/deform_attn.cc
  src/ops/deform_attn/reference.cc
  src/ops/rope/cpu/rope.cc
  src/ops/rope/reference.cc
  src/ops/rope/rope.cc
  src/ops/rope/rope_table.cc
  src/ops/sparse/conv.cc
  src/ops/sparse/cpu/conv.cc
  src/ops/sparse/cpu/map.cc
  src/ops/sparse/cpu/pool.cc
  src/ops/sparse/cpu/sites.cc
  src/ops/sparse/cpu/voxels.cc
  src/ops/sparse/cpu/weight_gradient.cc
  src/ops/sparse/from_pairs.cc
  src/ops/sparse/kernel_map.cc
  src/ops/sparse/map_checks.cc
  src/ops/sparse/map_data.cc
  src/ops/sparse/pool.cc
  src/ops/sparse/reference.cc
  src/ops/sparse/reference_map.cc
  src/ops/sparse/reference_voxels.cc
  src/ops/sparse/voxelize.cc)
gatherops_internal(gatherops_host)

set(gatherops_kernels
  src/ops/attention/cuda/split_keys.cu
  src/ops/attention/cuda/flash_sm80.cu
  src/ops/attention/cuda/merge.cu
  src/ops/attention/cuda/attention_simt.cu
  src/ops/attention/cuda/write_kv_cache.cu
  src/ops/deform_attn/cuda/backward.cu
  src/ops/deform_attn/cuda/forward.cu
  src/ops/rope/cuda/rope.cu
  src/ops/sparse/cuda/conv.cu
  src/ops/sparse/cuda/from_pairs.cu
  src/ops/sparse/cuda/map.cu
  src/ops/sparse/cuda/pool.cu
  src/ops/sparse/cuda/voxels.cu
  src/ops/sparse/cuda/weight_gradient.cu)
if(gatherops_has_cuda)
  add_library(gatherops_cuda_runtime OBJECT src/cuda/runtime.cc)
  gatherops_internal(gatherops_cuda_runtime)
  target_link_libraries(gatherops_cuda_runtime PRIVATE CUDA::toolkit)
  add_library(gatherops $<TARGET_OBJECTS:gatherops_host> $<TARGET_OBJECTS:gatherops_cuda_runtime>
                        src/cuda/probe.cu src/cuda/sort.cu ${gatherops_kernels})
  target_include_directories(gatherops PRIVATE src)
  target_compile_options(gatherops PRIVATE --expt-relaxed-constexpr --extended-lambda
    $<$<BOOL:${GATHEROPS_WERROR}>:-Werror=all-warnings -Xptxas=-warn-spills>)
  target_link_libraries(gatherops PRIVATE CUDA::cudart_static)
else()
  # A semicolon would split the definition.
  string(REPLACE ";" "\\073" why_no_cuda "${gatherops_why_no_cuda}")
  add_library(gatherops $<TARGET_OBJECTS:gatherops_host> src/cuda/absent.cc)
  target_compile_definitions(gatherops PRIVATE "GATHEROPS_WHY_NO_CUDA=\"${why_no_cuda}\"")
  gatherops_internal(gatherops)
endif()
add_library(gatherops::gatherops ALIAS gatherops)
target_compile_features(gatherops PUBLIC cxx_std_20)
target_include_directories(gatherops PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(gatherops PRIVATE Threads::Threads)
include(cmake/Install.cmake)

if(GATHEROPS_PYTHON OR GATHEROPS_TESTS)
  # Shared by the C++ tests and `python -m gatherops check`.
  add_library(gatherops_conformance STATIC
    src/conformance/attention_cases.cc
    src/conformance/deform_attn_cases.cc
    src/conformance/guarded_tensor.cc
    src/conformance/harness.cc
    src/conformance/rope_cases.cc
    src/conformance/sparse_cases.cc)
  gatherops_internal(gatherops_conformance)
endif()

if(GATHEROPS_PYTHON)
  add_subdirectory(bindings/python)
endif()

if(GATHEROPS_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
