# Builds and runs other projects: against an installation of BUILD that has moved, and with SOURCE as
# a subproject.
set(work ${BUILD}/install_test)
set(prefix ${work}/moved)
file(REMOVE_RECURSE ${work})
function(step)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  set(output "${output}" PARENT_SCOPE)
endfunction()

function(expect pattern)
  step(${ARGN})
  if(NOT output MATCHES "${pattern}")
    message(FATAL_ERROR "${ARGN} printed: ${output}")
  endif()
endfunction()

function(build folder name)
  step(${CMAKE_COMMAND} -S ${SOURCE}/${folder} -B ${work}/${name} -G Ninja ${ARGN})
  step(${CMAKE_COMMAND} --build ${work}/${name})
endfunction()

step(${CMAKE_COMMAND} --install ${BUILD} --prefix ${work}/first)
file(RENAME ${work}/first ${prefix})
set(rotated "\\(0\\.6603, -0\\.7510\\)") # cos 18 and sin 18
build(examples/consumer consumer -DCMAKE_PREFIX_PATH=${prefix})
expect(${rotated} ${work}/consumer/consumer)

build(examples/decode decode -DCMAKE_PREFIX_PATH=${prefix}
      "-DCMAKE_C_FLAGS=-std=c99 -Wall -Wextra -Wpedantic -Werror")
# The norm leaves 0.5, and (cos 102 - sin 102) / 2 is -0.4466.
expect("position 102: q 0\\.4466, cached k -0\\.4466, cached v 3\\.0000" ${work}/decode/decode)

# Neither CUDA's runtime nor its driver or NVRTC may be needed just to load the library.
file(GLOB library ${prefix}/lib*/libropejit.so)
step(ldd ${library})
if(output MATCHES "libcuda|libnvrtc")
  message(FATAL_ERROR "the library links CUDA: ${output}")
endif()

find_program(nvcc nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(nvcc)
  cmake_path(GET library PARENT_PATH folder)
  step(${nvcc} -x cu -std=c++17 -Werror all-warnings ${SOURCE}/tests/parent/engine.cpp
       -I${prefix}/include -L${folder} -lropejit -Xlinker -rpath=${folder} -o ${work}/from_nvcc)
  expect(${rotated} ${work}/from_nvcc)
else()
  message(STATUS "Skipped the consumer under nvcc, which is not there")
endif()

build(tests/parent parent -DROPEJIT_cuda_INCLUDE=${CUDA} -DROPEJIT_nvrtc_INCLUDE=${NVRTC})
expect(${rotated} ${work}/parent/engine)
step(${CMAKE_COMMAND} --install ${work}/parent --prefix ${work}/of_parent)
if(EXISTS ${work}/of_parent OR EXISTS ${work}/parent/compile_commands.json)
  message(FATAL_ERROR "the subproject added to the parent's installation or build folder")
endif()
