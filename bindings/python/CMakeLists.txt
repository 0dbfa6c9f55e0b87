find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
gatherops_find_dlpack(dlpack_headers)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cc)
nanobind_add_module(_C NB_SUPPRESS_WARNINGS NOMINSIZE ${binding_sources}
                    "${PROJECT_SOURCE_DIR}/src/probes/probes.cc")
gatherops_internal(_C)
set_property(SOURCE "${PROJECT_SOURCE_DIR}/src/probes/probes.cc" PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(_C SYSTEM PRIVATE ${dlpack_headers})
target_link_libraries(_C PRIVATE gatherops_conformance gatherops_static ${CMAKE_DL_LIBS})
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Another copy of the C++ library in the process must not replace ours.
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(TARGET gatherops_onnx_nodes)
  # The module is ONNX Runtime's library too, so a wheel holds each kernel once. Its references to
  # Python are weak, so that it loads in a process without Python.
  target_link_libraries(_C PRIVATE gatherops_onnx_nodes)
  target_compile_options(nanobind-static PUBLIC "SHELL:-include \"${CMAKE_CURRENT_SOURCE_DIR}/weak_python.h\"")
endif()

# All that a wheel holds.
add_custom_target(gatherops_python DEPENDS _C)
install(TARGETS _C LIBRARY DESTINATION gatherops COMPONENT python)
install(FILES gatherops.pth DESTINATION . COMPONENT python)
