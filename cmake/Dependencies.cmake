find_package(Threads REQUIRED)
# A parent project may have brought its own.
if(NOT TARGET fmt::fmt)
  find_package(fmt 9)
endif()
if(NOT TARGET nlohmann_json::nlohmann_json)
  find_package(nlohmann_json 3.11)
endif()
find_path(ROPEJIT_XXHASH_INCLUDE xxhash.h)
if(ROPEJIT_PYTHON)
  include(${CMAKE_CURRENT_LIST_DIR}/Python.cmake)
endif()
# Not cached, since it may be too old for the extension of a later configuration.
find_path(ROPEJIT_DLPACK_INCLUDE dlpack/dlpack.h NO_CACHE)
if(NOT TARGET fmt::fmt OR NOT TARGET nlohmann_json::nlohmann_json OR NOT ROPEJIT_XXHASH_INCLUDE
   OR NOT ROPEJIT_DLPACK_INCLUDE)
  message(FATAL_ERROR
    "rope-jit builds with fmt 9, nlohmann-json 3.11, xxHash, DLPack and Boost.Program_options from "
    "the system, and one is missing. On Debian or Ubuntu:\n"
    "  sudo apt-get install libfmt-dev nlohmann-json3-dev libxxhash-dev libdlpack-dev "
    "libboost-program-options-dev")
endif()

# Only headers are needed to build: the driver and NVRTC are opened at run time. They come from a
# toolkit, or from NVIDIA's wheels under a site-packages folder in CMAKE_PREFIX_PATH.
foreach(header cuda nvrtc)
  find_path(ROPEJIT_${header}_INCLUDE ${header}.h REQUIRED
    HINTS ENV CUDA_HOME ENV CUDA_PATH
    PATHS /usr/local/cuda
    PATH_SUFFIXES include nvidia/cu13/include nvidia/cuda_runtime/include nvidia/cuda_nvrtc/include)
endforeach()
add_library(ropejit_cuda_headers INTERFACE)
target_include_directories(ropejit_cuda_headers SYSTEM
  INTERFACE ${ROPEJIT_cuda_INCLUDE} ${ROPEJIT_nvrtc_INCLUDE})

# A wheel must not need libfmt where it is installed, and a parent's may not fit a shared library.
if(SKBUILD OR NOT PROJECT_IS_TOP_LEVEL)
  set(ROPEJIT_FMT fmt::fmt-header-only)
else()
  set(ROPEJIT_FMT fmt::fmt)
endif()
