#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <vector>

// One shared library that stands in for both libcuda.so.1 and libnvrtc.so.13. Its NVRTC hands the
// source through as the image, and its driver runs that on the CPU executor. Streams are
// synchronous, device memory is host memory, and time is made up.
//
// A process that cannot reach `script` may set FAKE_CUDA_EXECUTE=0, which is `execute = false`.

namespace fake_cuda {

struct LaunchRecord {
  std::string kernel;  ///< The canonical name.
  int device;
  unsigned block_size;
  bool dependent;
  unsigned tokens_ahead = 0;  ///< That its first section prefetches.
  bool early_trigger = false;
};

struct Script {
  int driver_version = 13000;
  int nvrtc_version = 13000;           ///< The driver refuses images from a later major version.
  std::vector<int> architectures{90};  ///< One GPU each.
  int l2_bytes = 0;                    ///< With 0, even the smallest first call is tuned.
  bool out_of_memory = false;
  bool memory_pools = true;
  bool reads_host_memory = false;
  const void* unknown_address = nullptr;  ///< Every other one is the GPU's.
  bool execute = true;  ///< False skips kernels and copies, for tests that only count.
  /// Microseconds that a launch takes on the made-up clock. A copy takes 10.
  std::function<double(const LaunchRecord&)> cost = [](const LaunchRecord&) { return 10.0; };
  std::function<void(const LaunchRecord&)> on_launch{};
  std::function<void()> on_compile{};
};

struct Tally {
  std::atomic<int> inits = 0, allocations = 0, live_allocations = 0, synchronisations = 0;
  std::atomic<int> live_pools = 0, captures = 0, broken_captures = 0;
};

#pragma GCC visibility push(default)
/// Change it only while no other thread calls the driver.
Script& script();
Tally& tally();
/// The device of this thread's context, or -1.
int current_device();
#pragma GCC visibility pop

}  // namespace fake_cuda
