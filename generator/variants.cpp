#include "generator/variants.hpp"

#include <algorithm>

#include "base/dtype.hpp"
#include "generator/schedule.hpp"

namespace ropejit {
namespace {

// A thread first finds its work and its coefficients, which takes as many instructions as three or
// four heads of that work. More heads per thread share this cost, and so keep a large call at the
// pace of memory. But each head also adds to the time of one thread, which is all that a small call
// takes. So the choice goes by a call's jobs: the threads that it would have at one head each.

struct Rule {
  int small_jobs_log2;  ///< A call with no more jobs is small, and takes one head per thread.
  int heads;            ///< Per thread, in all other calls.
};

Rule rule_for(const Operation& operation, const Lanes& lanes) {
  const bool alone = schedule_of(operation).team == Team::lane;
  const bool registers_to_spare = alone && operation.head_map == HeadMap::same;
  const int values = lanes.parts * lanes.width;
  const int bytes = values * size_of(operation.tensors[0].input);
  // With only a pair or two in a lane, the work itself is next to nothing.
  if (bytes < 16) return {14, registers_to_spare && lanes.width == 1 ? kMaxHeadsPerThread : 4};
  // A shift with scales has the most to share: slots, sines, and the scales' addresses.
  if (operation.shift && operation.finds_scales()) return {15, kMaxHeadsPerThread};
  // Scattered rows of wider types are bound by memory, and gain a little from more threads.
  if (operation.shift && alone && bytes > 16) return {15, 3};
  // Sines, or an axis for each pair, double the cost that the heads share.
  if (operation.table == TableKind::frequencies || operation.table == TableKind::angles ||
      operation.axis_order == AxisOrder::round_robin)
    return {bytes == 16 ? 15 : 14, bytes == 16 || registers_to_spare ? 4 : 2};
  if (operation.finds_scales() || operation.has_hadamard())
    return {15, operation.shared_norm() == NormScope::none ? 4 : 3};
  if (!alone) return {16, bytes > 16 ? 2 : operation.head_vectors ? 4 : 3};
  if (bytes == 16) return {15, lanes.parts == 1 ? 3 : 2};
  // Four coefficients for each pair leave room for fewer threads, which must each load more.
  const bool four_each = operation.per_channel || operation.table == TableKind::matrices;
  return {16, four_each && values == 16 && registers_to_spare ? 3 : 2};
}

/// Where the order of a sum depends on the choice, which therefore must not change with the size.
int fixed_heads_per_thread(const Operation& operation, std::int64_t heads) {
  const Schedule schedule = schedule_of(operation);
  const TensorSpec& first = operation.tensors[0];
  const Lanes lanes = lanes_of(operation, first.channels);
  // A thread loads up to 64 bytes. A bias doubles the totals that it keeps for each of its heads.
  const bool crowded = schedule.whole_tokens && schedule.walks && first.vectors[kernel::kBias];
  const bool wide = lanes.parts * lanes.width * size_of(first.input) >= 32;
  const std::uint8_t wanted = crowded || wide ? 2 : 4;
  return heads > 1 && can_serve({operation, {wanted}}, heads) ? wanted : 1;
}

}  // namespace

Knobs default_knobs(const Operation& operation, const Load& load) {
  const Schedule schedule = schedule_of(operation);
  // Streaming hints would slow the kernel that reads the output next. A table that is kept crowds
  // out what a walk prefetches, which costs up to a sixth.
  const CacheHints hints = schedule.walks ? CacheHints::none : CacheHints::keep_table;
  if (!schedule.takes_any_heads_per_thread())
    return {static_cast<std::uint8_t>(fixed_heads_per_thread(operation, load.heads)), hints};

  const TensorSpec& first = operation.tensors[0];
  const Lanes lanes = lanes_of(operation, first.channels);
  const Rule rule = rule_for(operation, lanes);
  const int job_bytes = lanes.parts * lanes.width * (size_of(first.input) + size_of(first.output));
  if (load.bytes / job_bytes <= std::int64_t{1} << rule.small_jobs_log2)
    return {1, hints, load.plain};
  return {static_cast<std::uint8_t>(load.heads == 1 ? 1 : rule.heads), hints};
}

bool keeps_bits(const Spec& spec, const Load& load) {
  if (schedule_of(spec.operation).takes_any_heads_per_thread())
    return load.plain || !spec.knobs.small;
  return spec.knobs.heads_per_thread == fixed_heads_per_thread(spec.operation, load.heads);
}

std::vector<Spec> default_variants(const Operation& operation) {
  std::vector<Spec> variants;
  for (const std::int64_t bytes : {std::int64_t{1} << kLargestSizeLog2, std::int64_t{1}}) {
    for (const std::int64_t heads : {8, 4, 512, 1}) {
      const Spec spec{operation, default_knobs(operation, {bytes, heads, true})};
      if (std::ranges::count(variants, spec) == 0) variants.push_back(spec);
    }
  }
  return variants;
}

}  // namespace ropejit
