#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/cuda/driver.hpp"
#include "runtime/load/builder.hpp"

namespace ropejit {

/// Where a kernel may start while the one before it drains: programmatic dependent launch.
enum class Overlap : std::uint8_t { nowhere, outside_graphs, anywhere };

/// Never unloaded: a captured CUDA graph may launch it after its Runtime is gone.
struct Kernel {
  Spec spec;
  CUkernel main = nullptr;
  CUkernel totals = nullptr;  ///< Only where the schedule walks.
  Overlap overlap = Overlap::nowhere;
  bool early_trigger = false;  ///< It lets the next kernel start before its own stores.
};

/// The kernels that are loaded into the driver. Each serves all GPUs of one architecture.
class Kernels {
 public:
  Kernels(const Options& options, const Driver& driver, cache::Cache& cache, Builder& builder)
      : options_(options), driver_(driver), cache_(cache), builder_(builder) {}

  /// From memory, else a cache, else NVRTC. `gpu` must be current. Threads that want the same
  /// kernel wait for one compile, and others do not wait.
  const Kernel& get(const Spec& spec, const Gpu& gpu);

  /// Does `get` for each, side by side, and returns when all are done. A kernel that fails is left
  /// out, and its error is for the call that needs it.
  void load_all(const std::vector<Spec>& specs, const Gpu& gpu);

 private:
  struct Slot {
    std::mutex mutex;
    std::optional<Kernel> kernel;
  };

  Kernel obtain(const Spec& spec, const Gpu& gpu);
  CUresult load(const cache::KernelEntry& entry, Kernel& kernel) const;

  const Options& options_;
  const Driver& driver_;
  cache::Cache& cache_;
  Builder& builder_;
  std::mutex mutex_;
  std::map<std::pair<std::string, int>, Slot> slots_;
};

}  // namespace ropejit
