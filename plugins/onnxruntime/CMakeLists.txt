# It holds its own copy of the kernels and links nothing of ONNX Runtime, so one file deploys it.
add_library(gatherops_onnxruntime MODULE described_nodes.cc node.cc operators.cc register.cc)
gatherops_warnings(gatherops_onnxruntime)
target_include_directories(gatherops_onnxruntime PRIVATE "${PROJECT_SOURCE_DIR}/include"
                                                         "${PROJECT_SOURCE_DIR}/src")
target_include_directories(gatherops_onnxruntime SYSTEM PRIVATE ${onnxruntime_headers})
target_link_libraries(gatherops_onnxruntime PRIVATE gatherops_static)
if(gatherops_has_cuda)
  target_compile_definitions(gatherops_onnxruntime PRIVATE GATHEROPS_HAS_CUDA)
  target_link_libraries(gatherops_onnxruntime PRIVATE CUDA::toolkit)
endif()
# ONNX Runtime unloads a library with its session, which would pull CUDA's runtime from under us.
target_link_options(gatherops_onnxruntime PRIVATE LINKER:-z,nodelete
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

install(TARGETS gatherops_onnxruntime LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}" COMPONENT cpp)
if(GATHEROPS_PYTHON)
  install(TARGETS gatherops_onnxruntime LIBRARY DESTINATION gatherops COMPONENT python)
endif()
