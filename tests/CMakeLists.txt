find_package(GTest REQUIRED)

# ropejit_test(NAME SOURCES ... [LINKS ...] [SHARDS N]): a GoogleTest program, which CTest runs as
# N tests side by side.
function(ropejit_test name)
  cmake_parse_arguments(arg "" "SHARDS" "SOURCES;LINKS" ${ARGN})
  add_executable(${name}_test ${arg_SOURCES} ${PROJECT_SOURCE_DIR}/tests/support/sanitizer_options.cpp)
  target_link_libraries(${name}_test PRIVATE ropejit_common GTest::gtest_main ${arg_LINKS})
  target_compile_options(${name}_test PRIVATE -O0)
  if(NOT arg_SHARDS)
    add_test(NAME ${name} COMMAND ${name}_test)
    return()
  endif()
  foreach(shard RANGE 1 ${arg_SHARDS})
    math(EXPR index "${shard} - 1")
    add_test(NAME ${name}_${shard} COMMAND ${name}_test)
    set_tests_properties(${name}_${shard} PROPERTIES
      ENVIRONMENT "GTEST_TOTAL_SHARDS=${arg_SHARDS};GTEST_SHARD_INDEX=${index}")
  endforeach()
endfunction()

add_subdirectory(fake_cuda)
add_subdirectory(models)

# Opens the fake and the real driver side by side, so it links neither.
ropejit_test(kernels SHARDS 4
  SOURCES kernels/combinations_test.cpp kernels/faults_test.cpp kernels/misses_test.cpp
  LINKS ropejit_measure)
target_compile_definitions(kernels_test PRIVATE FAKE_CUDA_LIBRARY="$<TARGET_FILE:fake_cuda>")
add_dependencies(kernels_test fake_cuda)

ropejit_test(generator SHARDS 2
  SOURCES cache/cache_test.cpp generator/name_test.cpp generator/nvrtc_test.cpp
          generator/source_test.cpp request/request_test.cpp
  LINKS ropejit_measure)
target_compile_definitions(generator_test PRIVATE FORMATS_DIR="${CMAKE_CURRENT_SOURCE_DIR}/formats")

ropejit_test(runtime
  SOURCES capi/capi_test.cpp measure/experiment_test.cpp
          runtime/buffers_test.cpp runtime/columns_test.cpp
          runtime/docs_test.cpp runtime/guest_test.cpp runtime/loading_test.cpp
          runtime/reference_test.cpp runtime/tuner_test.cpp runtime/validation_test.cpp
  LINKS ropejit_measure fake_cuda)
set(page ${PROJECT_SOURCE_DIR}/docs/reference/cpp.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
execute_process(COMMAND ${CMAKE_COMMAND} -DPAGE=${page}
                -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/docs/cpp_fragments.inc
                -P ${CMAKE_CURRENT_SOURCE_DIR}/extract_fragments.cmake COMMAND_ERROR_IS_FATAL ANY)
target_include_directories(runtime_test PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/docs)

ropejit_test(threads SOURCES runtime/threads_test.cpp LINKS ropejit_runtime fake_cuda)
# The first tests fork, which they may only do while this process has not opened the driver.
ropejit_test(processes SOURCES runtime/processes_test.cpp runtime/failing_disk_test.cpp
             LINKS ropejit_runtime fake_cuda)
foreach(call read write fsync close rename)
  target_link_options(processes_test PRIVATE LINKER:--wrap=${call})
endforeach()

add_executable(exit_program runtime/exit_program.cpp support/sanitizer_options.cpp)
target_link_libraries(exit_program PRIVATE ropejit_runtime)
add_test(NAME exit COMMAND exit_program)
set(fake ${PROJECT_BINARY_DIR}/fake_cuda)
set_tests_properties(exit PROPERTIES FAIL_REGULAR_EXPRESSION "."
  ENVIRONMENT "LD_LIBRARY_PATH=${fake};ROPE_JIT_NVRTC=${fake};ROPE_JIT_CACHE_DIR=${fake}/cache")

if(NOT ROPEJIT_SANITIZE)
  add_test(NAME install COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR}
           -DSOURCE=${PROJECT_SOURCE_DIR} -DCUDA=${ROPEJIT_cuda_INCLUDE} -DNVRTC=${ROPEJIT_nvrtc_INCLUDE}
           -P ${CMAKE_CURRENT_SOURCE_DIR}/install_test.cmake)
endif()
