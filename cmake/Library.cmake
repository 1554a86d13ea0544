# The installed library, ropejit::ropejit. It is shared and exports only include/ropejit, so that
# its users need none of its dependencies.
add_library(ropejit SHARED $<TARGET_OBJECTS:ropejit_runtime> $<TARGET_OBJECTS:ropejit_models>)
add_library(ropejit::ropejit ALIAS ropejit)
target_link_libraries(ropejit PRIVATE ropejit_cache ropejit_generator ${CMAKE_DL_LIBS})
target_compile_features(ropejit PUBLIC cxx_std_20)
target_include_directories(ropejit INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Source stays compatible between releases, but the structs of a call may grow.
set_target_properties(ropejit PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ropejit)
write_basic_package_version_file(ropejitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS ropejit EXPORT ropejit)
install(DIRECTORY include/ropejit TYPE INCLUDE)
install(EXPORT ropejit NAMESPACE ropejit:: FILE ropejitConfig.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/ropejitConfigVersion.cmake DESTINATION ${package_dir})
