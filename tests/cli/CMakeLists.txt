# A process with <build>/scripted_cuda in LD_LIBRARY_PATH has this library for its driver.
add_library(scripted_cuda MODULE scripted_cuda.cpp)
target_link_libraries(scripted_cuda PRIVATE ropejit_common ropejit_cuda_headers fake_cuda)
set_target_properties(scripted_cuda PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/scripted_cuda)
