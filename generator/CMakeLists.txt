ropejit_module(generator SOURCES spec.cpp)
