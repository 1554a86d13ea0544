#pragma once

#include <vector>

#include "runtime/cuda/resources.hpp"
#include "runtime/plan/plan.hpp"

namespace ropejit {

inline constexpr std::int64_t kScratchBytes = std::int64_t{192} << 20;
/// A call that moves no more leaves room for its table and workspace, so its trials are as large.
inline constexpr std::int64_t kWholeTrialBytes = kScratchBytes / 4 * 3;

/// Stand-ins for a problem on capped scratch memory: the same heads, types, weights and order in
/// memory, fewer tokens if need be, and no pointer to anything of the caller's.
class Rehearsal {
 public:
  /// Throws `Error` where the memory cannot be had.
  Rehearsal(const WorkStream& stream, const Problem& problem, MemoryOrder order);

  /// Stand-ins take turns, so that they do not just stay in the L2 cache.
  [[nodiscard]] const Problem& at(int turn) const { return problems_[turn % problems_.size()]; }

 private:
  DeviceMemory memory_;
  std::vector<Problem> problems_;
};

}  // namespace ropejit
