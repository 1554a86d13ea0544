#pragma once

#include "runtime/kernels.hpp"
#include "runtime/launches.hpp"

namespace ropejit {

inline constexpr int kDefaultBlockSize = 128;

/// A loaded kernel with the settings that it is launched with.
struct Launcher {
  const Kernel* kernel = nullptr;
  int block_size = kDefaultBlockSize;
  /// Let the kernel start while the one before it drains. It takes effect from sm_90 on.
  bool dependent_launch = true;

  /// Queues the whole problem on a stream of `gpu`, which must be current. Returns the number of
  /// launches.
  int run(const Driver& driver, const Gpu& gpu, const Problem& problem, const Plan& plan,
          CUstream stream, std::int64_t max_threads = Launches::kMaxThreads) const;

  /// One bare launch.
  void submit(const Driver& driver, const Gpu& gpu, CUkernel function, const Launch& launch,
              void** arguments, CUstream stream) const;
};

}  // namespace ropejit
