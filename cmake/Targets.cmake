set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# Besides a quicker build, this lets the steps of a warm call be inlined into each other.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

if(ROPEJIT_SANITIZE)
  add_compile_options(-fsanitize=${ROPEJIT_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${ROPEJIT_SANITIZE})
endif()

# What every target of the project compiles with.
add_library(ropejit_common INTERFACE)
target_include_directories(ropejit_common
  INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_options(ropejit_common
  INTERFACE -Wall -Wextra -Wshadow $<$<BOOL:${ROPEJIT_WERROR}>:-Werror>)
target_link_libraries(ropejit_common INTERFACE ${ROPEJIT_FMT} Threads::Threads)

# ropejit_module(NAME SOURCES ... [LINKS ...]): one folder's code, as the library ropejit_NAME.
function(ropejit_module name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINKS" ${ARGN})
  add_library(ropejit_${name} STATIC ${arg_SOURCES})
  target_link_libraries(ropejit_${name} PUBLIC ropejit_common ${arg_LINKS})
endfunction()
