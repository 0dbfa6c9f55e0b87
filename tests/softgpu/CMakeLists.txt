# The software GPU, which docs/internals/softgpu.md describes. It is built only on request.

# Every function of CUDA's runtime that is not modelled says so when it is called.
execute_process(COMMAND "${CMAKE_NM}" --dynamic --defined-only "${CUDA_cudart_LIBRARY}"
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " T cuda[A-Za-z0-9_]*" functions "${symbols}")
list(TRANSFORM functions REPLACE " T (.*)" "MISSING(\\1)")
list(JOIN functions "\n" functions)
file(CONFIGURE OUTPUT missing.cc CONTENT [[
extern "C" int softgpu_missing(const char*);
#define MISSING(name) \
  extern "C" __attribute__((weak, visibility("default"))) int name() { return softgpu_missing(#name); }
@functions@
]] @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
add_library(softgpu SHARED ${sources} missing.cc)
gatherops_warnings(softgpu)
target_include_directories(softgpu PRIVATE src PUBLIC include)
target_compile_options(softgpu PRIVATE -O3 -march=x86-64-v3 -fwrapv -fno-strict-aliasing
  -fno-math-errno -fno-trapping-math -ffp-contract=off -fno-sanitize=all
  -Wno-missing-field-initializers)
target_link_libraries(softgpu PUBLIC CUDA::toolkit PRIVATE ${CMAKE_DL_LIBS})
# torch opens the driver by this name.
file(CREATE_LINK libsoftgpu.so "${CMAKE_CURRENT_BINARY_DIR}/libcuda.so.1" SYMBOLIC)

# The library's own objects, with the software GPU in place of CUDA's runtime.
add_library(gatherops_on_softgpu STATIC ${objects})
set_target_properties(gatherops_on_softgpu PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_link_libraries(gatherops_on_softgpu PUBLIC softgpu Threads::Threads)

add_custom_target(softgpu_modules)
if(TARGET _C)
  add_library(_C_on_softgpu MODULE $<TARGET_OBJECTS:_C>)
  get_target_property(libraries _C LINK_LIBRARIES)
  get_target_property(options _C LINK_OPTIONS)
  list(TRANSFORM libraries REPLACE gatherops_static gatherops_on_softgpu)
  target_link_libraries(_C_on_softgpu PRIVATE ${libraries})
  target_link_options(_C_on_softgpu PRIVATE ${options})
  set_target_properties(_C_on_softgpu PROPERTIES
    OUTPUT_NAME _C LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)
  add_dependencies(softgpu_modules _C_on_softgpu)
endif()

add_library(softgpu_idle_handles SHARED idle_handles.cc)

function(add_softgpu_tests target)
  add_executable(${target} ${ARGN})
  set_target_properties(${target} PROPERTIES
    CUDA_ARCHITECTURES 90a-virtual CUDA_RUNTIME_LIBRARY None UNITY_BUILD OFF)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/include")
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr)
  target_link_libraries(${target} PRIVATE softgpu GTest::gtest_main)
endfunction()

if(NOT GATHEROPS_SANITIZE)
  add_softgpu_tests(softgpu_mistake_tests tests/mistakes_test.cu tests/pipeline_mistakes_test.cu)
  # These take long to compile, so `make test-softgpu` runs them.
  add_softgpu_tests(softgpu_model_tests tests/cub_test.cu tests/cute_test.cu tests/numbers_test.cu)
  gatherops_find_cute(cute_headers)
  target_include_directories(softgpu_model_tests SYSTEM PRIVATE ${cute_headers})
endif()
