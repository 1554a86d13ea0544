add_library(fake_cuda SHARED executor.cpp fake_driver.cpp fake_nvrtc.cpp host_compiler.cpp)
target_link_libraries(fake_cuda PRIVATE ropejit_common ropejit_cuda_headers ${CMAKE_DL_LIBS})

if(ROPEJIT_SANITIZE)
  set(host_flags "-O0 -g1 -fsanitize=${ROPEJIT_SANITIZE} -fno-sanitize-recover=all")
else()
  set(host_flags "-O1")
endif()
target_compile_definitions(fake_cuda
  PRIVATE HOST_COMPILER="${CMAKE_CXX_COMPILER}" HOST_FLAGS="${host_flags}"
          PRELUDE_DIR="${CMAKE_CURRENT_SOURCE_DIR}" COMPILED_DIR="${CMAKE_CURRENT_BINARY_DIR}/compiled"
  INTERFACE FAKE_CUDA_LIBRARY="$<TARGET_FILE:fake_cuda>")

# A process with this folder in LD_LIBRARY_PATH and ROPE_JIT_NVRTC has a fake GPU.
set(folder ${PROJECT_BINARY_DIR}/fake_cuda)
set_target_properties(fake_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${folder})
foreach(name libcuda.so.1 libnvrtc.so.13)
  add_custom_command(TARGET fake_cuda POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE_NAME:fake_cuda> ${folder}/${name})
endforeach()
