cmake_minimum_required(VERSION 3.24)
project(ropejit VERSION 0.1.0 LANGUAGES CXX)

option(ROPEJIT_CLI "Build the rope-jit command" ON)
option(ROPEJIT_PYTHON "Build the Python extension" OFF)
option(ROPEJIT_TESTS "Build the tests" OFF)
option(ROPEJIT_WERROR "Treat warnings as errors" OFF)
set(ROPEJIT_SANITIZE "" CACHE STRING "Sanitizers for all code, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

# Each folder uses only those above it.
add_subdirectory(generator)
add_subdirectory(runtime)
if(EXISTS ${PROJECT_SOURCE_DIR}/models/CMakeLists.txt)
  add_subdirectory(models)
endif()
if(ROPEJIT_PYTHON)
  add_subdirectory(python)
endif()

if(ROPEJIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
