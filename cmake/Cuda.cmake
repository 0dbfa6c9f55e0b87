# Decides whether the CUDA back end is built. Sets `gatherops_has_cuda`, and if it is not, gives the
# cause and the remedy in `gatherops_why_no_cuda`, which the library repeats when it meets a GPU.

set(GATHEROPS_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO where nvcc is found")
string(TOUPPER "${GATHEROPS_CUDA}" cuda_choice)
set(gatherops_has_cuda FALSE)

macro(leave_cuda_out why)
  set(gatherops_why_no_cuda "${why}")
  if(NOT cuda_choice STREQUAL "AUTO")
    message(FATAL_ERROR "gatherops cannot build its CUDA back end, because ${why}.")
  endif()
  message(WARNING "gatherops is being built FOR THE CPU ONLY, because ${why}. "
                  "If that is what you want, set GATHEROPS_CUDA=OFF.")
  return()
endmacro()

if(NOT GATHEROPS_CUDA)
  set(gatherops_why_no_cuda "GATHEROPS_CUDA was OFF; build it again without that setting")
  return()
elseif(cuda_choice STREQUAL "AUTO" AND CMAKE_CROSSCOMPILING)
  set(gatherops_why_no_cuda "it was cross-compiled; build it with GATHEROPS_CUDA=ON")
  return()
endif()

# CMake tries the compiler on the architectures that are asked for, and one bad entry would fail it.
set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "CUDA architectures; empty for the default")
set(asked_architectures ${CMAKE_CUDA_ARCHITECTURES})
set(ENV{CUDAARCHS} 80)
set(CMAKE_CUDA_ARCHITECTURES 80)

if(NOT CMAKE_CUDA_COMPILER)
  if(NOT DEFINED ENV{CUDACXX})
    # In the order in which torch's extensions look.
    find_program(nvcc_path nvcc NO_CACHE PATH_SUFFIXES bin
                 HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda)
    if(NOT nvcc_path)
      leave_cuda_out("nvcc was not under CUDA_HOME, on PATH or in /usr/local/cuda; install the \
CUDA toolkit, set CUDA_HOME to its folder, and build again")
    endif()
    set(ENV{CUDACXX} "${nvcc_path}")
  endif()
  unset(CMAKE_CUDA_COMPILER CACHE)  # An earlier failure is not final.
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    leave_cuda_out("$ENV{CUDACXX} could not compile a test program; if it refuses the C++ \
compiler, set CUDAHOSTCXX to one that it supports, and build again")
  endif()
endif()

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
# The static runtime opens the driver only when it is called, so the library loads without one.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
  leave_cuda_out("nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.1; set CUDA_HOME to a newer \
toolkit, and build again")
endif()

include("${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake")
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-arch OUTPUT_VARIABLE nvcc_architectures)
string(REGEX MATCHALL "[0-9]+" nvcc_architectures "${nvcc_architectures}")
gatherops_choose_architectures(CMAKE_CUDA_ARCHITECTURES
  "${asked_architectures}" "${nvcc_architectures}" "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
if(NOT CMAKE_CUDA_ARCHITECTURES)
  list(JOIN asked_architectures ", " asked_architectures)
  leave_cuda_out("no architecture in CUDAARCHS (${asked_architectures}) is from sm_80 on and known \
to nvcc; for such a card, build again without CUDAARCHS")
endif()
if(GATHEROPS_TESTS)
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "-real" "")  # The software GPU runs the PTX.
endif()
message(STATUS "gatherops: CUDA ${CMAKE_CUDA_COMPILER_VERSION}, for ${CMAKE_CUDA_ARCHITECTURES}")

# Debian 12's CMake does not know that nvcc has C++20, and would silently ask for C++17.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit REQUIRED)
set(gatherops_has_cuda TRUE)
