# Each dependency is used where it is installed, and otherwise unpacked from conda-forge.

# Sets `result` to the folder of the unpacked package. A failure is an error, unless a further
# argument is OPTIONAL, in which case `result` is empty.
function(gatherops_fetch result package sha256 advice)
  cmake_path(GET package STEM LAST_ONLY name)
  if(EXISTS "${PROJECT_SOURCE_DIR}/third_party/${name}")  # An sdist brings them along.
    set(${result} "${PROJECT_SOURCE_DIR}/third_party/${name}" PARENT_SCOPE)
    return()
  endif()
  set(folder "${GATHEROPS_DOWNLOAD_DIR}/${name}")
  file(LOCK "${folder}.lock" GUARD FUNCTION)  # Build trees share the folder.
  if(NOT EXISTS "${folder}")
    message(STATUS "Fetching ${name} from conda-forge")
    find_package(Python QUIET COMPONENTS Interpreter)
    set(failed TRUE)
    if(Python_Interpreter_FOUND)
      file(MAKE_DIRECTORY "${GATHEROPS_DOWNLOAD_DIR}")
      execute_process(
        COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch_packages.py"
                "${package}" "${sha256}" "${folder}"
        RESULT_VARIABLE failed)
    endif()
    set(problem "Could not fetch ${name}, which takes Python, py-rattler and a network. ${advice}")
    if(failed AND "OPTIONAL" IN_LIST ARGN)
      message(WARNING "${problem}")
      set(folder "")
    elseif(failed)
      message(FATAL_ERROR "${problem}")
    endif()
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# Sets `result` to an include folder. Headers are the same on every platform.
function(gatherops_find_highway result)
  find_package(hwy 1.4 CONFIG QUIET)
  if(hwy_FOUND)
    get_target_property(headers hwy::hwy INTERFACE_INCLUDE_DIRECTORIES)
  else()
    gatherops_fetch(folder linux-64/libhwy-1.4.0-h57c4cff_2.conda
      06ab9eb5db305b29f0f671dced4a43eca4b0c1990351bad963d25341057f74d4
      "Install Highway 1.4 or later and add it to CMAKE_PREFIX_PATH.")
    set(headers "${folder}/include")
  endif()
  set(${result} "${headers}" PARENT_SCOPE)
endfunction()

# DLPack's CMake package does not carry its real version, so this looks at the header.
function(gatherops_has_exchange_api valid folder)
  file(STRINGS "${folder}/dlpack/dlpack.h" found REGEX "DLPackExchangeAPIHeader")
  if(NOT found)
    set(${valid} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(gatherops_find_dlpack result)
  find_path(dlpack_headers dlpack/dlpack.h VALIDATOR gatherops_has_exchange_api NO_CACHE)
  if(NOT dlpack_headers)
    gatherops_fetch(folder linux-64/dlpack-1.3-hecca717_0.conda
      537cc39a2e0df25025b5a39efcf94439a68487cfa3b7dc04d85035749827ff7e
      "Install DLPack 1.3 or later and add it to CMAKE_PREFIX_PATH.")
    set(dlpack_headers "${folder}/include")
  endif()
  set(${result} "${dlpack_headers}" PARENT_SCOPE)
endfunction()

function(gatherops_find_onnxruntime result)
  find_path(onnxruntime_headers onnxruntime_c_api.h NO_CACHE
            PATH_SUFFIXES onnxruntime onnxruntime/core/session)
  if(NOT onnxruntime_headers)
    string(REPLACE AUTO OPTIONAL need "${GATHEROPS_ONNXRUNTIME}")
    gatherops_fetch(folder linux-64/onnxruntime-cpp-1.20.1-h641f3bf_0_cpu.conda
      7f922be30f5aa09c14ca836f69dc31114d20fbcc44271eb7b4ee4a73c3693541
      "The operators for ONNX Runtime need version 1.18 or later in CMAKE_PREFIX_PATH." ${need})
    if(folder)
      set(onnxruntime_headers "${folder}/include/onnxruntime/core/session")
    endif()
  endif()
  set(${result} "${onnxruntime_headers}" PARENT_SCOPE)
endfunction()

# For the software GPU's own tests.
function(gatherops_find_cute result)
  find_path(cute_headers cute/atom/mma_traits_sm80.hpp NO_CACHE)
  if(NOT cute_headers)
    gatherops_fetch(folder linux-64/cutlass-4.3.5-h7bcfba5_0.conda
      7e2e8bab1ccf86e34f894d3d6d96a1c75edbbffd51b0aac0c71431355b409baa
      "Install CUTLASS and add it to CMAKE_PREFIX_PATH.")
    set(cute_headers "${folder}/include")
  endif()
  set(${result} "${cute_headers}" PARENT_SCOPE)
endfunction()

# Defines GTest::gtest_main.
function(gatherops_find_googletest)
  if(GATHEROPS_GOOGLETEST_SOURCE)
    set(BUILD_GMOCK OFF)
    set(INSTALL_GTEST OFF)
    add_subdirectory("${GATHEROPS_GOOGLETEST_SOURCE}" googletest EXCLUDE_FROM_ALL SYSTEM)
    return()
  endif()
  find_package(GTest CONFIG QUIET)
  if(GTest_FOUND)
    return()
  endif()
  set(advice "Install GoogleTest, or set GATHEROPS_GOOGLETEST_SOURCE to its source folder.")
  if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    message(FATAL_ERROR "The tests need GoogleTest. ${advice}")
  endif()
  # Later builds need a newer libstdc++ than g++ 12 has.
  gatherops_fetch(folder linux-64/gtest-1.14.0-h434a139_2.conda
    ab0e85e60f03c97802437c93577d03f5352dc0cde3f38abefda41dae99a576b0 "${advice}")
  find_package(GTest CONFIG REQUIRED PATHS "${folder}" NO_DEFAULT_PATH)
endfunction()
