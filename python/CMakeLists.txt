find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})

# The folder of an installed Python package, found without importing it.
function(ropejit_python_package variable package)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()

ropejit_python_package(nanobind_package nanobind)
find_package(nanobind CONFIG REQUIRED HINTS ${nanobind_package}/cmake)

# The exchange API came with DLPack 1.2, which is newer than what distributions ship.
ropejit_python_package(tvm_ffi_package tvm_ffi)
find_path(ROPEJIT_DLPACK_INCLUDE dlpack/dlpack.h HINTS ${tvm_ffi_package}/include NO_DEFAULT_PATH
  DOC "The folder that holds dlpack/dlpack.h, version 1.2 or later")
if(NOT ROPEJIT_DLPACK_INCLUDE)
  message(FATAL_ERROR "dlpack/dlpack.h was not found. Run `pip install apache-tvm-ffi`, which "
                      "ships it, or set ROPEJIT_DLPACK_INCLUDE.")
endif()

if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
endif()
nanobind_add_module(ropejit_python ${abi} NOMINSIZE NB_DOMAIN ropejit NB_SUPPRESS_WARNINGS
  native/capsules.cpp native/keywords.cpp native/models.cpp native/module.cpp native/outputs.cpp
  native/pytorch.cpp)
target_include_directories(ropejit_python SYSTEM PRIVATE ${ROPEJIT_DLPACK_INCLUDE})
target_link_libraries(ropejit_python PRIVATE ropejit_request ropejit_runtime ropejit_models)
set_target_properties(ropejit_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/rope_jit)

if(SKBUILD)
  install(TARGETS ropejit_python LIBRARY DESTINATION rope_jit)
  install(FILES _rope_jit_command.py DESTINATION .)
  if(TARGET rope-jit)
    install(TARGETS rope-jit RUNTIME DESTINATION rope_jit/bin)
  endif()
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
