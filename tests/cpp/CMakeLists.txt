gatherops_find_googletest()

# Built only on request, so that an editable install does not wait for it.
file(GLOB test_sources CONFIGURE_DEPENDS *_test.cc)
list(FILTER test_sources EXCLUDE REGEX "/(cuda_|emulator_|fragments_)[^/]*$")  # These come below.
add_executable(gatherops_tests EXCLUDE_FROM_ALL ${test_sources})
gatherops_internal(gatherops_tests)
# Optimising would take longer than it saves.
target_compile_options(gatherops_tests PRIVATE -O0)
target_link_libraries(gatherops_tests PRIVATE gatherops_conformance GTest::gtest_main)

# The emulator switches stacks in x86-64 assembly.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_library(gatherops_emulator OBJECT EXCLUDE_FROM_ALL
              emulator/barriers.cc emulator/fiber.cc emulator/matrices.cc emulator/runtime.cc
              emulator/scheduler.cc emulator/wgmma.cc)
  target_compile_options(gatherops_emulator PRIVATE -O3 -fno-sanitize=all)
  add_library(gatherops_emulated OBJECT EXCLUDE_FROM_ALL ${gatherops_cuda_kernels} emulator/sort.cc)
  set_source_files_properties(${gatherops_cuda_kernels} PROPERTIES LANGUAGE CXX)
  target_compile_options(gatherops_emulated PRIVATE -O1 -fno-strict-aliasing)
  target_sources(gatherops_tests PRIVATE cuda_conformance_test.cc cuda_guards_test.cc
                 emulator_sm90_test.cc emulator_test.cc)
  foreach(target gatherops_emulator gatherops_emulated)
    gatherops_internal(${target})
    # Its headers come first, and so replace those of the same name in src/cuda.
    target_include_directories(${target} BEFORE PRIVATE emulator)
  endforeach()
  target_include_directories(gatherops_tests BEFORE PRIVATE emulator)
  target_link_libraries(gatherops_tests PRIVATE gatherops_emulator gatherops_emulated gatherops_host
                                                gatherops_c_api Threads::Threads)
  if(gatherops_has_cuda)
    target_link_libraries(gatherops_tests PRIVATE gatherops_device)
  else()
    add_library(gatherops_choosers OBJECT EXCLUDE_FROM_ALL ${gatherops_cuda_choosers})
    gatherops_internal(gatherops_choosers)
    target_link_libraries(gatherops_tests PRIVATE gatherops_choosers)
  endif()
else()
  target_link_libraries(gatherops_tests PRIVATE gatherops_static)
endif()

if(gatherops_has_cuda)
  gatherops_find_cute(cute_headers)
  add_library(gatherops_cute_test OBJECT EXCLUDE_FROM_ALL fragments_test.cc)
  target_include_directories(gatherops_cute_test PRIVATE emulator "${PROJECT_SOURCE_DIR}/src")
  target_include_directories(gatherops_cute_test SYSTEM PRIVATE ${cute_headers})
  target_link_libraries(gatherops_cute_test PRIVATE GTest::gtest CUDA::toolkit)
  target_link_libraries(gatherops_tests PRIVATE gatherops_cute_test)

  # A program of its own, as it replaces CUDA's runtime.
  add_executable(gatherops_runtime_tests EXCLUDE_FROM_ALL cuda_runtime_test.cc)
  gatherops_internal(gatherops_runtime_tests)
  target_link_libraries(gatherops_runtime_tests PRIVATE gatherops_cuda_runtime CUDA::toolkit
                                                        GTest::gtest_main)
  add_dependencies(gatherops_tests gatherops_runtime_tests)
  add_test(NAME CudaRuntime.OnAModelOfCuda COMMAND gatherops_runtime_tests)
endif()
if(CMAKE_CROSSCOMPILING_EMULATOR)
  target_compile_definitions(gatherops_tests PRIVATE GATHEROPS_EMULATED)
endif()

# A program of its own, as it replaces operator new.
add_executable(gatherops_fuzz EXCLUDE_FROM_ALL fuzz/arguments.cc fuzz/calls.cc fuzz/main.cc)
gatherops_internal(gatherops_fuzz)
target_compile_options(gatherops_fuzz PRIVATE -O0)
target_link_libraries(gatherops_fuzz PRIVATE gatherops_static)
add_dependencies(gatherops_tests gatherops_fuzz)
if(GATHEROPS_SANITIZE MATCHES "fuzzer")
  target_compile_definitions(gatherops_fuzz PRIVATE GATHEROPS_LIBFUZZER)
  target_link_options(gatherops_fuzz PRIVATE -fsanitize=fuzzer)
else()
  add_test(NAME FrontEnds.SurviveSpoiltCalls COMMAND gatherops_fuzz)
endif()

include(GoogleTest)
gtest_discover_tests(gatherops_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     PROPERTIES TIMEOUT 900)

if(NOT CMAKE_CROSSCOMPILING AND NOT GATHEROPS_SANITIZE)
  add_executable(gatherops_shared_example EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/examples/cpp/deform_attn.cc")
  gatherops_internal(gatherops_shared_example)
  target_link_libraries(gatherops_shared_example PRIVATE gatherops_shared)
  add_dependencies(gatherops_tests gatherops gatherops_shared_example)
  if(TARGET gatherops_onnxruntime)
    add_dependencies(gatherops_tests gatherops_onnxruntime)
  endif()
  add_test(NAME SharedLibrary.RunsTheExample COMMAND gatherops_shared_example)
  add_test(NAME SharedLibrary.ExportsThePublicApiAlone
    COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" "-DLIBRARY=$<TARGET_FILE:${shared_library}>"
            "-DHEADERS=${PROJECT_SOURCE_DIR}/include/gatherops"
            -P "${CMAKE_CURRENT_SOURCE_DIR}/exports_test.cmake")
  add_test(NAME InstalledPackage.BuildsTheExamplesAndTheSnippets
    COMMAND "${CMAKE_COMMAND}" "-DBUILD=${PROJECT_BINARY_DIR}" "-DCOMPILER=${CMAKE_CXX_COMPILER}"
            "-DEXAMPLES=${PROJECT_SOURCE_DIR}/examples" "-DDOCS=${PROJECT_SOURCE_DIR}/docs"
            -P "${CMAKE_CURRENT_SOURCE_DIR}/installed_package_test.cmake")
endif()
