# Configure with ROPEJIT_SANITIZE=fuzzer-no-link,address,undefined.
add_executable(readers_fuzzer readers_fuzzer.cpp)
target_link_libraries(readers_fuzzer PRIVATE ropejit_cache ropejit_generator ropejit_models)
target_link_options(readers_fuzzer PRIVATE -fsanitize=fuzzer)
