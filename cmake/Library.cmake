# The library, ropejit::ropejit. It is shared, so that its users need none of its dependencies.
set(modules ropejit_capi ropejit_models ropejit_request ropejit_runtime ropejit_cache
            ropejit_generator)
add_library(ropejit SHARED)
add_library(ropejit::ropejit ALIAS ropejit)
foreach(module ${modules})
  target_sources(ropejit PRIVATE $<TARGET_OBJECTS:${module}>)
endforeach()
target_link_libraries(ropejit PRIVATE ropejit_common ${CMAKE_DL_LIBS})
target_compile_features(ropejit INTERFACE cxx_std_17)
target_include_directories(ropejit INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(ropejit SYSTEM INTERFACE $<BUILD_INTERFACE:${ROPEJIT_DLPACK_INCLUDE}>)
set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_link_options(ropejit PRIVATE LINKER:--version-script=${exports} LINKER:-Bsymbolic-functions)
set_target_properties(ropejit PROPERTIES LINK_DEPENDS ${exports})

# What the command and the extension link. They use more than include/ropejit.
add_library(ropejit_engine INTERFACE)
if(SKBUILD)
  # A wheel holds the engine once, so there the library exports its inner parts too.
  set_target_properties(${modules} PROPERTIES CXX_VISIBILITY_PRESET default)
  foreach(module ${modules})
    target_compile_options(${module} PRIVATE -fno-semantic-interposition)
  endforeach()
  target_link_libraries(ropejit_engine
    INTERFACE ropejit ropejit_common ropejit_cuda_headers nlohmann_json::nlohmann_json)
  install(FILES ${ROPEJIT_DLPACK_INCLUDE}/dlpack/dlpack.h
          DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/dlpack)
else()
  target_link_libraries(ropejit_engine INTERFACE ${modules})
  # Source stays compatible between releases, but the structs of a call may grow.
  set_target_properties(ropejit PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

if(ROPEJIT_INSTALL)
  include(CMakePackageConfigHelpers)
  set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ropejit)
  write_basic_package_version_file(ropejitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(TARGETS ropejit EXPORT ropejit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(DIRECTORY include/ropejit TYPE INCLUDE)
  install(EXPORT ropejit NAMESPACE ropejit:: FILE ropejitConfig.cmake DESTINATION ${package_dir})
  install(FILES ${PROJECT_BINARY_DIR}/ropejitConfigVersion.cmake DESTINATION ${package_dir})
endif()
