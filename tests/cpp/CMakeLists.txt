gatherops_find_googletest()

# Built only on request, so that an editable install does not wait for it.
add_executable(gatherops_tests EXCLUDE_FROM_ALL
  attention_test.cc
  checker_test.cc
  conformance_test.cc
  context_test.cc
  deform_attn_test.cc
  element_test.cc
  harness_test.cc
  overlap_test.cc
  sparse_test.cc)
gatherops_internal(gatherops_tests)
target_link_libraries(gatherops_tests PRIVATE gatherops_conformance GTest::gtest_main)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  target_compile_definitions(gatherops_tests PRIVATE GATHEROPS_EMULATED)
endif()

include(GoogleTest)
gtest_discover_tests(gatherops_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     PROPERTIES TIMEOUT 900)

if(NOT CMAKE_CROSSCOMPILING AND NOT GATHEROPS_SANITIZE)
  add_test(NAME InstalledPackage.BuildsTheExample
    COMMAND "${CMAKE_COMMAND}" "-DBUILD=${PROJECT_BINARY_DIR}" "-DCOMPILER=${CMAKE_CXX_COMPILER}"
            "-DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp"
            -P "${CMAKE_CURRENT_SOURCE_DIR}/installed_package_test.cmake")
endif()
