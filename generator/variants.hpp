#pragma once

#include <cstdint>
#include <vector>

#include "generator/spec.hpp"

// The knobs that an operation runs with unless `rope-jit tune` found better ones. They were fitted
// on an H100 and an H200; docs/performance.md has the measurements.

namespace ropejit {

/// No call moves more bytes than two to this power.
inline constexpr int kLargestSizeLog2 = 40;

/// All that the choice among the default variants depends on.
struct Load {
  std::int64_t bytes;  ///< Read plus written.
  std::int64_t heads;  ///< Of the tensor that has most.
  /// All tensors have the same tokens, with no token range and no context parallelism.
  bool plain = false;
};

Knobs default_knobs(const Operation& operation, const Load& load);

/// Whether `spec` can take the place of the default variant, with the same bits.
bool keeps_bits(const Spec& spec, const Load& load);

/// Every spec that `default_knobs` can lead to, the one for large calls first.
std::vector<Spec> default_variants(const Operation& operation);

}  // namespace ropejit
