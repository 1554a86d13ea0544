# An engine in strict C++17 that has rope-jit as a subproject, and no version or build type.
cmake_minimum_required(VERSION 3.24)
project(engine LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)

function(read_settings result)
  get_cmake_property(names VARIABLES)
  list(FILTER names INCLUDE REGEX "^(CMAKE|BUILD)_")
  # Packages leave these in the cache, whoever looks for them.
  list(FILTER names EXCLUDE REGEX "^CMAKE_(HAVE_|CURRENT_|MATCH_|PARENT_LIST_FILE)")
  foreach(name ${names})
    list(APPEND settings "${name}=${${name}}")
  endforeach()
  set(${result} ${settings} PARENT_SCOPE)
endfunction()

read_settings(before)
add_subdirectory(../.. ropejit)
read_settings(changed)
list(REMOVE_ITEM changed ${before})
if(changed OR TARGET rope-jit OR TARGET runtime_test)
  message(FATAL_ERROR "The subproject has its command or its tests, or changed: ${changed}")
endif()

add_executable(engine engine.cpp)
target_link_libraries(engine PRIVATE ropejit::ropejit)
target_compile_options(engine PRIVATE -Wall -Wextra -Wpedantic -Werror)
