ropejit_module(cache SOURCES cache.cpp envelope.cpp files.cpp inventory.cpp records.cpp)
target_include_directories(ropejit_cache SYSTEM PRIVATE ${ROPEJIT_XXHASH_INCLUDE})
