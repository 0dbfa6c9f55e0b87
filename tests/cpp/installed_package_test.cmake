# Installs the library, moves it, and builds and runs the examples and the manual's C++ snippets
# against that copy alone.

set(work "${BUILD}/installed_package_test")
file(REMOVE_RECURSE "${work}")

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(build source folder)
  run("${CMAKE_COMMAND}" -S "${source}" -B "${work}/${folder}" "-DCMAKE_PREFIX_PATH=${work}/moved"
      "-DCMAKE_CXX_COMPILER=${COMPILER}" --no-warn-unused-cli)
  run("${CMAKE_COMMAND}" --build "${work}/${folder}")
endfunction()

run("${CMAKE_COMMAND}" --install "${BUILD}" --component cpp --prefix "${work}/first")
file(RENAME "${work}/first" "${work}/moved")
function(expect_output expected)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE printed COMMAND_ERROR_IS_FATAL ANY)
  if(NOT printed MATCHES "^${expected}\n$")
    message(FATAL_ERROR "${ARGN} printed: ${printed}")
  endif()
endfunction()

build("${EXAMPLES}/cpp" cpp)
expect_output("sample 3, slope .4, 6." "${work}/cpp/deform_attn_example")

set(from_c "2 outputs: 21 340\nrefused: sparse.conv: output must have shape [^\n]*")
build("${EXAMPLES}/c" c)
expect_output("${from_c}" "${work}/c/sparse_conv_example")

file(GLOB_RECURSE description "${work}/moved/gatherops.pc")
cmake_path(GET description PARENT_PATH folder)
execute_process(COMMAND pkg-config --cflags --libs "${description}" OUTPUT_VARIABLE flags
                COMMAND_ERROR_IS_FATAL ANY)
separate_arguments(flags UNIX_COMMAND "${flags}")
run(cc -std=c99 -pedantic -Wall -Wextra -Werror "${EXAMPLES}/c/sparse_conv.c" ${flags}
    "-Wl,-rpath,${folder}/.." -o "${work}/by_pkg_config")
expect_output("${from_c}" "${work}/by_pkg_config")

# A snippet is a whole program, whose exit status says whether it got the right answer.
set(project "cmake_minimum_required(VERSION 3.25)\nproject(snippets CXX)\nfind_package(gatherops)\n")
file(GLOB_RECURSE pages "${DOCS}/*.md")
foreach(page IN LISTS pages)
  file(READ "${page}" text)
  while(text MATCHES "```cpp\n([^`]*)```(.*)")
    set(text "${CMAKE_MATCH_2}")
    cmake_path(GET page STEM name)
    list(LENGTH programs number)
    file(WRITE "${work}/snippets/${name}${number}.cc" "${CMAKE_MATCH_1}")
    list(APPEND programs "${name}${number}")
    string(APPEND project "add_executable(${name}${number} ${name}${number}.cc)\n"
                          "target_link_libraries(${name}${number} gatherops::gatherops)\n")
  endwhile()
endforeach()
if(NOT programs)
  message(FATAL_ERROR "Found no C++ snippet in ${DOCS}")
endif()
file(WRITE "${work}/snippets/CMakeLists.txt" "${project}")
build("${work}/snippets" snippets/build)
foreach(program IN LISTS programs)
  run("${work}/snippets/build/${program}")
endforeach()
