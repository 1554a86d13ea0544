# The toolchain of `./run dist`: conda-forge's GCC, whose sysroot has glibc 2.28.
set(CMAKE_CXX_COMPILER x86_64-conda-linux-gnu-g++)

# fmt, nlohmann-json, xxHash and Boost still come from the system, as headers and one static library.
# Its folder is searched last, so that the C library's headers are the sysroot's.
set(CMAKE_CXX_FLAGS_INIT "-idirafter /usr/include")
set(CMAKE_LIBRARY_ARCHITECTURE x86_64-linux-gnu)

# The libstdc++ of those systems predates C++20. Ours is linked in and hidden, so that it never meets
# PyTorch's. libgcc stays shared: a process needs one unwinder.
set(CMAKE_EXE_LINKER_FLAGS_INIT "-static-libstdc++ -Wl,--exclude-libs,ALL,--gc-sections")
set(CMAKE_MODULE_LINKER_FLAGS_INIT ${CMAKE_EXE_LINKER_FLAGS_INIT})
set(CMAKE_SHARED_LINKER_FLAGS_INIT ${CMAKE_EXE_LINKER_FLAGS_INIT})
