#pragma once

#include "runtime/load/kernels.hpp"
#include "runtime/plan/launches.hpp"

namespace ropejit {

class KernelChain;

inline constexpr int kDefaultBlockSize = 128;
inline constexpr int kUsualLookahead = 100;

/// A loaded kernel with the settings that it is launched with.
struct Launcher {
  const Kernel* kernel = nullptr;
  int block_size = kDefaultBlockSize;
  /// Let the kernel start while the one before it drains, where `Kernel::overlap` allows it.
  bool dependent_launch = true;
  int lookahead = kUsualLookahead;  ///< How far threads prefetch, in percent.

  /// Queues the whole problem on a stream of `gpu`, which must be current. Returns the number of
  /// launches.
  int run(const Driver& driver, const Gpu& gpu, const Problem& problem, const Plan& plan,
          CUstream stream, std::int64_t max_threads = Launches::kMaxThreads) const;

  /// Adds the same launches to a graph.
  void add_to(KernelChain& chain, const Driver& driver, const Gpu& gpu, const Problem& problem,
              const Plan& plan) const;

  /// One bare launch.
  void submit(const Driver& driver, CUkernel function, const Launch& launch, void** arguments,
              CUstream stream) const;
};

}  // namespace ropejit
