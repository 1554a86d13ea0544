# Static, so that the program runs where Boost is not installed.
set(Boost_USE_STATIC_LIBS ON)
find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS program_options)

add_executable(rope-jit
  commands/bench.cpp commands/cache.cpp commands/demo.cpp commands/describe.cpp
  commands/doctor.cpp commands/precompile.cpp commands/source.cpp commands/tune.cpp
  arguments.cpp inspection.cpp kernel_options.cpp launch_text.cpp machine.cpp main.cpp
  model_kernels.cpp model_options.cpp patch_kernels.cpp process.cpp program.cpp spelling.cpp
  table.cpp tuning_cases.cpp workload_options.cpp)
target_link_libraries(rope-jit PRIVATE ropejit_measure Boost::program_options)
# Nothing here is hot, and more would only slow the build. At -O0 the linker would take this
# target's copies of small inline functions for the runtime's too, which `bench` times.
target_compile_options(rope-jit PRIVATE -O1)

if(SKBUILD)
  set_target_properties(rope-jit PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
endif()
if(ROPEJIT_INSTALL)
  install(TARGETS rope-jit RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR})
endif()

if(ROPEJIT_TESTS)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/cli tests)
endif()
