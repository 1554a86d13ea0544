if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
endif()
nanobind_add_module(ropejit_python ${abi} NOMINSIZE NB_DOMAIN ropejit NB_SUPPRESS_WARNINGS
  native/capsules.cpp native/keywords.cpp native/models.cpp native/module.cpp native/outputs.cpp
  native/prepared.cpp native/pytorch.cpp native/sites.cpp)
target_include_directories(ropejit_python SYSTEM PRIVATE ${ROPEJIT_DLPACK_INCLUDE})
target_link_libraries(ropejit_python PRIVATE ropejit_engine)
set_target_properties(ropejit_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/rope_jit)

if(SKBUILD)
  set_target_properties(ropejit_python PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  install(TARGETS ropejit_python LIBRARY DESTINATION rope_jit)
  install(FILES _rope_jit_command.py DESTINATION .)
else()
  # Links to the sources make <build>/python importable, and keep it current as they are edited.
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
       *.py *.pyi *.typed)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source}
         SYMBOLIC)
  endforeach()
endif()
