# The package behind find_package(gatherops) and pkg-config.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/gatherops")
install(TARGETS gatherops gatherops_shared EXPORT gatherops-targets COMPONENT cpp
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/ DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}" COMPONENT cpp)
install(EXPORT gatherops-targets NAMESPACE gatherops:: DESTINATION "${package_dir}" COMPONENT cpp)
write_basic_package_version_file(gatherops-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/gatherops-config.cmake.in gatherops-config.cmake @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/gatherops-config.cmake"
              "${PROJECT_BINARY_DIR}/gatherops-config-version.cmake"
        DESTINATION "${package_dir}" COMPONENT cpp)

# Its paths are relative to itself, so that the installed folder can be moved.
set(pkgconfig_dir "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig")
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY "${pkgconfig_dir}"
           OUTPUT_VARIABLE relative_includedir)
configure_file(cmake/gatherops.pc.in gatherops.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/gatherops.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig"
        COMPONENT cpp)
