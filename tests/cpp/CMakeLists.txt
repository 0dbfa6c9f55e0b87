# Built only on request, so that an editable install does not wait for it.
file(GLOB test_sources CONFIGURE_DEPENDS *_test.cc)
add_executable(gatherops_tests EXCLUDE_FROM_ALL ${test_sources})
gatherops_internal(gatherops_tests)
# Optimising would take longer than it saves.
target_compile_options(gatherops_tests PRIVATE -O0)
target_link_libraries(gatherops_tests PRIVATE gatherops_conformance gatherops_static GTest::gtest_main)

if(TARGET softgpu)
  add_subdirectory(cuda EXCLUDE_FROM_ALL)
else()
  add_test(NAME Cuda.IsNotTestedWithoutNvccAndX86 COMMAND "${CMAKE_COMMAND}" -E false)
  set_tests_properties(Cuda.IsNotTestedWithoutNvccAndX86 PROPERTIES SKIP_RETURN_CODE 1)
endif()
if(CMAKE_CROSSCOMPILING_EMULATOR)
  target_compile_definitions(gatherops_tests PRIVATE GATHEROPS_EMULATED)
endif()

# A program of its own, as it replaces operator new.
add_executable(gatherops_fuzz EXCLUDE_FROM_ALL fuzz/arguments.cc fuzz/calls.cc fuzz/main.cc
                                               fuzz/perception_calls.cc)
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
