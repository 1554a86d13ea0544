#include "generator/schedule.hpp"

#include <algorithm>
#include <bit>

namespace ropejit {

int run_of(const Operation& operation, const Channels& channels, int width) {
  const bool adjacent = channels.pairing == Pairing::interleaved && width > 1;
  unsigned boundaries = adjacent ? width / 2 : width;
  if (operation.axis_order == AxisOrder::round_robin) return 1;
  for (const unsigned section : operation.split) boundaries |= section;
  return 1 << std::countr_zero(boundaries);
}

Lanes lanes_of(const Operation& operation, const Channels& channels) {
  const Team team = schedule_of(operation).team;
  const bool alone = team == Team::lane;
  const bool adjacent = channels.pairing == Pairing::interleaved;
  int widest = 0;
  unsigned windows = 0;
  for (const TensorSpec& tensor : operation.tensors) {
    widest = std::max<int>(widest, tensor.channels.head_dim);
    windows |= tensor.channels.rotary_dim;
  }
  Lanes lanes{};
  lanes.width = operation.width;
  lanes.parts = adjacent && lanes.width > 1 ? 1 : 2;
  // A team's threads also hold weights and sums. Eight values each leave registers for more heads,
  // but sixteen are better than to read a head twice.
  // A Hadamard transform shuffles every value for each doubling of the lanes, so it takes sixteen.
  // So do a shift, whose channels may be single bytes, and a dynamic scale, which each lane
  // computes.
  const bool few_lanes = operation.shift || (team == Team::head && operation.finds_scales()) ||
                         (operation.has_hadamard() && operation.shared_norm() == NormScope::none);
  if (!alone && !few_lanes && widest <= 8 * kWarpSize && !adjacent)
    lanes.width = std::min(lanes.width, 4);
  if (!alone && (few_lanes || widest > lanes.width * kWarpSize) && windows % (2 * lanes.width) == 0)
    lanes.parts = 2;
  // All divisors here are powers of two; shifts keep this cheap enough for every call.
  const unsigned values = lanes.parts * lanes.width;
  const int shift = std::countr_zero(values);
  lanes.run = run_of(operation, channels, lanes.width);
  lanes.rotary = channels.rotary_dim >> shift;
  lanes.total = static_cast<int>((channels.head_dim + values - 1) >> shift);
  lanes.threads = alone ? lanes.total : std::min(lanes.total, kWarpSize);
  return lanes;
}

bool shares_section(const Operation& operation, const TensorSpec& first, const TensorSpec& second) {
  // Shuffles and barriers need their threads in step, which tensors of different types are not.
  // Blocks of whole tokens of different sizes would leave threads idle.
  const Schedule schedule = schedule_of(operation);
  if (schedule.walks || schedule.whole_tokens) return false;
  return schedule.team == Team::lane ? first.channels == second.channels
                                     : distinct_tensors(operation) == 1;
}

int parked_values(const Spec& spec) {
  const Schedule schedule = schedule_of(spec.operation);
  const Lanes lanes = lanes_of(spec.operation, spec.operation.widest_window());
  const int heads = spec.knobs.heads_per_thread;
  const int values = lanes.parts * lanes.width;
  const bool fits = heads > 1 && values >= 4 && heads * values <= 32;
  return schedule.walks && schedule.whole_tokens && fits ? heads * values : 0;
}

int most_groups(const Operation& operation, const Lanes& lanes) {
  if (schedule_of(operation).team == Team::token) return kMaxBlockSize / lanes.threads;
  return kMaxBlockSize / kWarpSize * (kWarpSize / lanes.threads);
}

bool can_serve(const Spec& spec, std::int64_t heads) {
  const Operation& operation = spec.operation;
  const std::int64_t per_thread = spec.knobs.heads_per_thread;
  if (!schedule_of(operation).whole_tokens || per_thread == 1) return true;
  return std::ranges::all_of(operation.tensors, [&](const TensorSpec& tensor) {
    return heads <= most_groups(operation, lanes_of(operation, tensor.channels)) * per_thread;
  });
}

}  // namespace ropejit
