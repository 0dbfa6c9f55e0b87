cmake_minimum_required(VERSION 3.25)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/gatherops/version.h)
file(READ include/gatherops/version.h version_header)
string(REGEX MATCH "GATHEROPS_VERSION \"([0-9.]+)\"" version_line "${version_header}")
project(gatherops VERSION ${CMAKE_MATCH_1} LANGUAGES CXX)

option(GATHEROPS_PYTHON "Build the Python module" OFF)
set(onnxruntime_default OFF)
if(PROJECT_IS_TOP_LEVEL)
  set(onnxruntime_default AUTO)
endif()
set(GATHEROPS_ONNXRUNTIME ${onnxruntime_default} CACHE STRING
    "Build the operators for ONNX Runtime: ON, OFF, or AUTO where its header can be had")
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
# The public headers make their own declarations visible.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(GATHEROPS_SANITIZE)
  string(REPLACE "," ";" sanitizers "${GATHEROPS_SANITIZE}")  # nvcc splits options at commas.
  list(TRANSFORM sanitizers PREPEND -fsanitize=)
  foreach(option ${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=>${option})
  endforeach()
  # Sanitizers give g++ false alarms about empty optionals. The other builds keep this warning.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized>)
  add_link_options(-fsanitize=${GATHEROPS_SANITIZE})
endif()

if(PROJECT_IS_TOP_LEVEL)
  find_program(GATHEROPS_COMPILER_CACHE NAMES ccache sccache DOC "A compiler cache, or OFF")
  foreach(language CXX CUDA)
    if(GATHEROPS_COMPILER_CACHE AND NOT CMAKE_${language}_COMPILER_LAUNCHER)
      set(CMAKE_${language}_COMPILER_LAUNCHER "${GATHEROPS_COMPILER_CACHE}")
    endif()
  endforeach()
endif()

include(cmake/Cuda.cmake)
include(cmake/Dependencies.cmake)
find_package(Threads REQUIRED)
gatherops_find_highway(highway_headers)

function(gatherops_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wno-psabi -Werror=switch
                         $<$<BOOL:${GATHEROPS_WERROR}>:-Werror>)
endfunction()

# For every target that sees the private headers.
function(gatherops_internal target)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src"
                                               "${PROJECT_SOURCE_DIR}/include")
  target_include_directories(${target} SYSTEM PRIVATE ${highway_headers})
  # Kernels fuse where they say so. Were the compiler to choose, two instantiations of one sum could
  # round differently, and results would depend on the thread count.
  target_compile_options(${target} PRIVATE -ffp-contract=off)
  gatherops_warnings(${target})
endfunction()

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS
     src/core/*.cc src/frontend/*.cc src/registry/*.cc src/simd/*.cc src/ops/*.cc)
file(GLOB_RECURSE gatherops_cuda_kernels CONFIGURE_DEPENDS src/ops/*.cu src/cuda/sm90/*.cu)
set(gatherops_cuda_choosers ${host_sources})
set(conformance_cases ${host_sources})
list(FILTER gatherops_cuda_choosers INCLUDE REGEX "/cuda/[^/]*$")
list(FILTER conformance_cases INCLUDE REGEX "[/_]cases.cc$")
list(REMOVE_ITEM host_sources ${gatherops_cuda_choosers} ${conformance_cases})

foreach(source IN LISTS host_sources)
  file(STRINGS "${source}" is_vector_kernel REGEX "hwy/foreach_target.h")
  if(is_vector_kernel)
    # It includes itself once for each SIMD target.
    set_property(SOURCE "${source}" PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
    # Inlining a check into every access of an unrolled loop takes longer than the tests do.
    if(GATHEROPS_SANITIZE MATCHES "^address")
      set_property(SOURCE "${source}" PROPERTY COMPILE_OPTIONS -O0)
    endif()
  endif()
endforeach()

# Otherwise g++ keeps a branch for each clamp, and does not vectorise the loop around it.
set_source_files_properties(src/ops/points/cpu/forest.cc PROPERTIES
                            COMPILE_OPTIONS -fno-trapping-math SKIP_UNITY_BUILD_INCLUSION ON)

# All but the CUDA back end, which is real or absent.
add_library(gatherops_host OBJECT ${host_sources} src/cuda/faults.cc src/cuda/queue.cc)
gatherops_internal(gatherops_host)
file(GLOB c_api_sources CONFIGURE_DEPENDS bindings/c/*.cc)
add_library(gatherops_c_api OBJECT ${c_api_sources})
gatherops_warnings(gatherops_c_api)
target_include_directories(gatherops_c_api PRIVATE include)
set(objects $<TARGET_OBJECTS:gatherops_host> $<TARGET_OBJECTS:gatherops_c_api>
            $<TARGET_OBJECTS:gatherops_device>)

if(gatherops_has_cuda)
  add_library(gatherops_cuda_runtime OBJECT src/cuda/runtime.cc)
  gatherops_internal(gatherops_cuda_runtime)
  target_link_libraries(gatherops_cuda_runtime PRIVATE CUDA::toolkit)
  add_library(gatherops_device OBJECT ${gatherops_cuda_choosers})
  set(hopper_kernels ${gatherops_cuda_kernels})
  set(portable_kernels ${gatherops_cuda_kernels})
  list(FILTER hopper_kernels INCLUDE REGEX "_sm90.cu$")
  list(FILTER portable_kernels EXCLUDE REGEX "_sm90.cu$")
  add_library(gatherops_cuda OBJECT src/cuda/probe.cu src/cuda/sort.cu ${portable_kernels})
  set(nvcc_targets gatherops_cuda)
  if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90")
    set(hopper_architecture 90a-real)
    if(CMAKE_CUDA_ARCHITECTURES STREQUAL "90-virtual")
      set(hopper_architecture 90a-virtual)
    elseif(GATHEROPS_TESTS)
      set(hopper_architecture 90a)
    endif()
    # Only sm_90a has wgmma. The runtime loads code for a card on its first launch there, so other
    # cards never meet these.
    add_library(gatherops_hopper OBJECT ${hopper_kernels})
    set_target_properties(gatherops_hopper PROPERTIES CUDA_ARCHITECTURES ${hopper_architecture} UNITY_BUILD OFF)
    list(APPEND nvcc_targets gatherops_hopper)
  else()
    target_sources(gatherops_device PRIVATE src/cuda/sm90/absent.cc)
    target_compile_definitions(gatherops_device PRIVATE GATHEROPS_WITHOUT_SM90)
  endif()
  foreach(target IN LISTS nvcc_targets)
    target_include_directories(${target} PRIVATE src include)
    target_compile_options(${target} PRIVATE --expt-relaxed-constexpr --extended-lambda
      $<$<BOOL:${GATHEROPS_WERROR}>:-Werror=all-warnings -Xptxas=-warn-spills>)
    list(APPEND objects $<TARGET_OBJECTS:${target}>)
  endforeach()
  list(APPEND objects $<TARGET_OBJECTS:gatherops_cuda_runtime>)
else()
  add_library(gatherops_device OBJECT ${gatherops_cuda_choosers} src/cuda/absent.cc)
  # A semicolon would split the definition.
  string(REPLACE ";" "\\073" why_no_cuda "${gatherops_why_no_cuda}")
  target_compile_definitions(gatherops_device PRIVATE "GATHEROPS_WHY_NO_CUDA=\"${why_no_cuda}\"")
endif()
gatherops_internal(gatherops_device)

# Links the objects above into `target`; further arguments go to add_library.
function(gatherops_add_library target)
  add_library(${target} ${ARGN} ${objects})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  if(gatherops_has_cuda)
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  endif()
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_link_options(${target} PRIVATE
                        "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
  endif()
endfunction()

gatherops_add_library(gatherops)
target_compile_features(gatherops PUBLIC cxx_std_20)
target_include_directories(gatherops PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")

# The one for C programs, which need neither a C++ compiler nor CUDA's toolkit.
if(BUILD_SHARED_LIBS)
  set(shared_library gatherops)
  add_library(gatherops_shared INTERFACE)
  target_link_libraries(gatherops_shared INTERFACE gatherops)
else()
  set(shared_library gatherops_shared)
  gatherops_add_library(gatherops_shared SHARED)
  target_include_directories(gatherops_shared PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
endif()
# The C API only grows, so its soname stays.
set_target_properties(${shared_library} PROPERTIES OUTPUT_NAME gatherops SOVERSION 1
                                                   VERSION 1.${PROJECT_VERSION})
set_target_properties(gatherops_shared PROPERTIES EXPORT_NAME shared)
add_library(gatherops::gatherops ALIAS gatherops)
add_library(gatherops::shared ALIAS gatherops_shared)
include(cmake/Install.cmake)

# For programs that call private functions, or that must hold their own copy of the library.
gatherops_add_library(gatherops_static STATIC EXCLUDE_FROM_ALL)

if(GATHEROPS_ONNXRUNTIME)
  gatherops_find_onnxruntime(onnxruntime_headers)
endif()
if(onnxruntime_headers)
  add_subdirectory(plugins/onnxruntime)
endif()

if(GATHEROPS_PYTHON OR GATHEROPS_TESTS)
  # Shared by the C++ tests and `python -m gatherops check`.
  file(GLOB conformance_sources CONFIGURE_DEPENDS src/conformance/*.cc)
  add_library(gatherops_conformance STATIC ${conformance_sources} ${conformance_cases})
  gatherops_internal(gatherops_conformance)
endif()

if(GATHEROPS_PYTHON)
  add_subdirectory(bindings/python)
endif()

if(GATHEROPS_TESTS)
  enable_testing()
  gatherops_find_googletest()
  if(gatherops_has_cuda AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    add_subdirectory(tests/softgpu EXCLUDE_FROM_ALL)
  endif()
  add_subdirectory(tests/cpp)
endif()
