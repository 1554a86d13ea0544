find_package(GTest REQUIRED)

# ropejit_test(NAME SOURCES ... [LINKS ...]): a GoogleTest program, run by CTest as one test.
function(ropejit_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINKS" ${ARGN})
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE ropejit_common GTest::gtest_main ${arg_LINKS})
  target_compile_options(${name}_test PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

add_subdirectory(fake_cuda)
add_subdirectory(models)
