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
ropejit_test(kernels SHARDS 4 SOURCES kernels/combinations_test.cpp kernels/faults_test.cpp
             LINKS ropejit_measure)
target_compile_definitions(kernels_test PRIVATE FAKE_CUDA_LIBRARY="$<TARGET_FILE:fake_cuda>")
add_dependencies(kernels_test fake_cuda)
