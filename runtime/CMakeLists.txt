ropejit_module(runtime
  SOURCES
    host/locate.cpp host/reference.cpp host/scalar.cpp
    validate/arguments.cpp validate/bounds.cpp validate/coefficients.cpp validate/operands.cpp
    validate/overlap.cpp validate/positions.cpp validate/resolve.cpp
    options.cpp runtime.cpp
  LINKS ropejit_generator)
target_compile_definitions(ropejit_runtime PRIVATE ROPEJIT_VERSION="${PROJECT_VERSION}")
