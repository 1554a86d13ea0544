#include "generator/variants.hpp"

#include <algorithm>

#include "base/dtype.hpp"

namespace ropejit {
namespace {

// Below this, a call is over before it fills the GPU, and latency is all that counts.
constexpr std::int64_t kFewBytes = std::int64_t{4} << 20;

}  // namespace

Knobs default_knobs(const Operation& operation, const Load& load) {
  const int lane_bytes =
      lanes_of(operation).parts * operation.width * size_of(operation.types[0].input);
  const auto many = static_cast<std::uint8_t>(std::clamp(64 / lane_bytes, 1, kMaxHeadsPerThread));
  const bool one_variant = operation.norm == NormScope::across_heads || operation.norm_backward;
  if (!one_variant && (load.bytes <= kFewBytes || load.heads == 1)) return {1, CacheHints::none};
  return {many, CacheHints::stream_loads};
}

std::vector<Spec> default_variants(const Operation& operation) {
  std::vector<Spec> variants;
  for (const std::int64_t bytes : {std::int64_t{1} << 40, std::int64_t{1}}) {
    for (const std::int64_t heads : {64, 1}) {
      const Spec spec{operation, default_knobs(operation, {bytes, heads})};
      if (std::find(variants.begin(), variants.end(), spec) == variants.end())
        variants.push_back(spec);
    }
  }
  return variants;
}

}  // namespace ropejit
