find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_path(ROPEJIT_XXHASH_INCLUDE xxhash.h REQUIRED)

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

# A wheel must not need libfmt where it is installed.
if(SKBUILD)
  set(ROPEJIT_FMT fmt::fmt-header-only)
else()
  set(ROPEJIT_FMT fmt::fmt)
endif()
