#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>
#include <vector>

// Edge data came with CUDA 12.3. A build from older headers still uses it under a later driver.
#if CUDA_VERSION < 12030
struct CUgraphEdgeData {
  unsigned char from_port, to_port, type, reserved[5];
};
enum { CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = 1, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC = 1 };
using PFN_cuGraphAddDependencies_v12030 = CUresult (*)(CUgraph, const CUgraphNode*,
                                                       const CUgraphNode*, const CUgraphEdgeData*,
                                                       size_t);
#endif

namespace ropejit {

// Member, symbol, and the version of its typedef. Each symbol is asked for at exactly that
// version, because later ones changed signatures. One that is newer than the driver stays null.
#define ROPEJIT_DRIVER_FUNCTIONS(X)                                  \
  X(init, cuInit, 2000)                                              \
  X(get_error_name, cuGetErrorName, 6000)                            \
  X(device_count, cuDeviceGetCount, 2000)                            \
  X(device_get, cuDeviceGet, 2000)                                   \
  X(device_attribute, cuDeviceGetAttribute, 2000)                    \
  X(device_name, cuDeviceGetName, 2000)                              \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, 7000)          \
  X(current_context, cuCtxGetCurrent, 4000)                          \
  X(current_device, cuCtxGetDevice, 2000)                            \
  X(push_context, cuCtxPushCurrent, 4000)                            \
  X(pop_context, cuCtxPopCurrent, 4000)                              \
  X(load_library, cuLibraryLoadData, 12000)                          \
  X(library_kernel, cuLibraryGetKernel, 12000)                       \
  X(kernel_function, cuKernelGetFunction, 12000)                     \
  X(set_function_attribute, cuFuncSetAttribute, 9000)                \
  X(occupancy, cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050)    \
  X(launch, cuLaunchKernelEx, 11060)                                 \
  X(is_capturing, cuStreamIsCapturing, 10000)                        \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010) \
  X(create_stream, cuStreamCreate, 2000)                             \
  X(destroy_stream, cuStreamDestroy, 4000)                           \
  X(synchronize, cuStreamSynchronize, 2000)                          \
  X(begin_capture, cuStreamBeginCapture, 10010)                      \
  X(end_capture, cuStreamEndCapture, 10000)                          \
  X(create_graph, cuGraphCreate, 10000)                              \
  X(add_kernel_node, cuGraphAddKernelNode, 12000)                    \
  X(add_edges, cuGraphAddDependencies, 12030)                        \
  X(instantiate_graph, cuGraphInstantiateWithFlags, 11040)           \
  X(launch_graph, cuGraphLaunch, 10000)                              \
  X(destroy_graph, cuGraphDestroy, 10000)                            \
  X(destroy_executable_graph, cuGraphExecDestroy, 10000)             \
  X(create_event, cuEventCreate, 2000)                               \
  X(record_event, cuEventRecord, 2000)                               \
  X(elapsed_time, cuEventElapsedTime, 2000)                          \
  X(destroy_event, cuEventDestroy, 4000)                             \
  X(create_pool, cuMemPoolCreate, 11020)                             \
  X(destroy_pool, cuMemPoolDestroy, 11020)                           \
  X(allocate_from_pool, cuMemAllocFromPoolAsync, 11020)              \
  X(free_to_pool, cuMemFreeAsync, 11020)                             \
  X(allocate, cuMemAlloc, 3020)                                      \
  X(free, cuMemFree, 3020)                                           \
  X(pointer_attribute, cuPointerGetAttribute, 4000)                  \
  X(fill, cuMemsetD8Async, 3020)                                     \
  X(copy, cuMemcpyAsync, 4000)

inline constexpr const char* kDriverLibrary = "libcuda.so.1";

struct Gpu {
  int ordinal;
  CUdevice handle;
  std::string name;
  int arch;  ///< 90 for compute capability 9.0.
  int multiprocessors;
  int l2_bytes;
  double bytes_per_second;  ///< The peak of its memory.
  bool memory_pools;        ///< Some virtual GPUs have none.
  bool reads_host_memory;   ///< Any of it, as on Grace Hopper.
};

/// The CUDA driver, opened and initialised. It is never closed.
struct Driver {
  /// Throws `Error` with the remedy where there is no usable driver or GPU.
  explicit Driver(const std::string& library);

#define ROPEJIT_MEMBER(member, symbol, version) PFN_##symbol##_v##version member = nullptr;
  ROPEJIT_DRIVER_FUNCTIONS(ROPEJIT_MEMBER)
#undef ROPEJIT_MEMBER

  int version = 0;  ///< 13000 for a driver that serves CUDA 13.0.
  std::vector<Gpu> gpus;

  /// Throws `Error` for an ordinal that this machine lacks.
  [[nodiscard]] const Gpu& gpu(int ordinal) const;
  [[nodiscard]] std::string version_text() const;
  [[nodiscard]] std::string error_name(CUresult result) const;

  /// `action` completes "could not ...".
  void check(CUresult result, const char* action) const {
    if (result != CUDA_SUCCESS) throw_failure(result, action);
  }

  /// True also where the driver cannot tell.
  [[nodiscard]] bool may_be_capturing(CUstream stream) const;

 private:
  [[noreturn]] void throw_failure(CUresult result, const char* action) const;
};

/// CUDA does not survive a fork. Throws `Error` in a child of a process that had opened the driver.
void refuse_if_forked();

}  // namespace ropejit
