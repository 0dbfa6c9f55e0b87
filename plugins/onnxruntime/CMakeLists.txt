# These link nothing of ONNX Runtime. The Python module has them too.
add_library(gatherops_onnx_nodes OBJECT described_nodes.cc node.cc operators.cc register.cc)
gatherops_warnings(gatherops_onnx_nodes)
target_include_directories(gatherops_onnx_nodes PRIVATE "${PROJECT_SOURCE_DIR}/include"
                                                        "${PROJECT_SOURCE_DIR}/src")
target_include_directories(gatherops_onnx_nodes SYSTEM PRIVATE ${onnxruntime_headers})
if(gatherops_has_cuda)
  target_compile_definitions(gatherops_onnx_nodes PRIVATE GATHEROPS_HAS_CUDA)
  target_link_libraries(gatherops_onnx_nodes PRIVATE CUDA::toolkit)
endif()
# ONNX Runtime unloads a library with its session, which would pull CUDA's runtime from under us.
target_link_options(gatherops_onnx_nodes INTERFACE LINKER:-z,nodelete)

# It holds its own copy of the kernels, so one file deploys it.
add_library(gatherops_onnxruntime MODULE)
target_link_libraries(gatherops_onnxruntime PRIVATE gatherops_onnx_nodes gatherops_static)
target_link_options(gatherops_onnxruntime PRIVATE
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
install(TARGETS gatherops_onnxruntime LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}" COMPONENT cpp)
