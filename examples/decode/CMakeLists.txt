cmake_minimum_required(VERSION 3.24)
project(decode LANGUAGES C)

option(ON_GPU "Run in a CUDA graph, and not on the host" OFF)

find_package(ropejit REQUIRED)

add_executable(decode main.c)
target_link_libraries(decode PRIVATE ropejit::ropejit m)
if(ON_GPU)
  enable_language(CXX)
  find_package(CUDAToolkit REQUIRED)
  target_link_libraries(decode PRIVATE CUDA::cudart_static)
  target_compile_definitions(decode PRIVATE ON_GPU)
endif()
