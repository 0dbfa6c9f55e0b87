# Installs the library, moves it, and builds and runs the example against that copy alone.

set(work "${BUILD}/installed_package_test")
file(REMOVE_RECURSE "${work}")

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

run("${CMAKE_COMMAND}" --install "${BUILD}" --component cpp --prefix "${work}/first")
file(RENAME "${work}/first" "${work}/moved")
run("${CMAKE_COMMAND}" -S "${EXAMPLE}" -B "${work}/example" "-DCMAKE_PREFIX_PATH=${work}/moved"
    "-DCMAKE_CXX_COMPILER=${COMPILER}")
run("${CMAKE_COMMAND}" --build "${work}/example")

execute_process(COMMAND "${work}/example/deform_attn_example" OUTPUT_VARIABLE printed
                COMMAND_ERROR_IS_FATAL ANY)
if(NOT printed STREQUAL "sample 3, slope (4, 6)\n")
  message(FATAL_ERROR "The example printed: ${printed}")
endif()
