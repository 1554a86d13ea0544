# Installs BUILD, moves the installation, and builds and runs the example against it.
set(work ${BUILD}/install_test)
file(REMOVE_RECURSE ${work})
function(step)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  set(output "${output}" PARENT_SCOPE)
endfunction()

step(${CMAKE_COMMAND} --install ${BUILD} --prefix ${work}/first)
file(RENAME ${work}/first ${work}/moved)
step(${CMAKE_COMMAND} -S ${EXAMPLE} -B ${work}/consumer -DCMAKE_PREFIX_PATH=${work}/moved)
step(${CMAKE_COMMAND} --build ${work}/consumer)
step(${work}/consumer/consumer)
# cos 18 and sin 18
if(NOT output MATCHES "\\(0\\.6603, -0\\.7510\\)")
  message(FATAL_ERROR "the example printed: ${output}")
endif()

# Neither CUDA's runtime nor its driver or NVRTC may be needed just to load the library.
file(GLOB library ${work}/moved/lib*/libropejit.so)
step(ldd ${library})
if(output MATCHES "libcuda|libnvrtc")
  message(FATAL_ERROR "the library links CUDA: ${output}")
endif()
