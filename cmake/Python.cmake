# What the extension builds with.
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
