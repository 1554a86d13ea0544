ropejit_module(capi SOURCES functions.cpp values.cpp LINKS ropejit_request ropejit_runtime)
target_include_directories(ropejit_capi SYSTEM PUBLIC ${ROPEJIT_DLPACK_INCLUDE})
