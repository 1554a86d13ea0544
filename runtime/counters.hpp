#pragma once

#include <atomic>
#include <cstdint>

namespace ropejit {

/// The live form of `Statistics`.
struct Counters {
  std::atomic<std::uint64_t> launches = 0, host_calls = 0, compiles = 0, cache_hits = 0,
                             tunings = 0;
};

}  // namespace ropejit
