#include "generator/spec.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/dtype.hpp"
#include "base/fail.hpp"

namespace ropejit {
namespace {

void validate_channels(const Operation& op) {
  if (op.head_dim < 2 || op.head_dim > kMaxHeadDim) {
    refuse("head_dim is {}, but must be 2 to {}", op.head_dim, kMaxHeadDim);
  }
  if (op.rotary_dim < 2 || op.rotary_dim % 2 != 0) {
    refuse("rotary_dim is {}, but must be even and positive", op.rotary_dim);
  }
  if (op.rotary_offset + op.rotary_dim > op.head_dim) {
    refuse("rotary_dim is {} from rotary_offset {}, but head_dim is {}", op.rotary_dim,
           op.rotary_offset, op.head_dim);
  }
}

void validate_axes(const Operation& op) {
  if (op.axes < 1 || op.axes > kMaxAxes) refuse("a split has 1 to 4 axes, not {}", op.axes);
  const auto* const end = op.split.begin() + (op.axes > 1 ? op.axes : 0);
  const bool round_robin = op.axis_order == AxisOrder::round_robin;
  if (std::accumulate(end, op.split.end(), 0) != 0 || (round_robin && op.axes == 1)) {
    refuse("a split and a round robin need several axes");
  }
  if (op.axes == 1) return;
  if (op.positions != PositionKind::grid && op.positions != PositionKind::ids) {
    refuse("a split needs grid or ids positions");
  }
  if (std::accumulate(op.split.begin(), end, 0) != op.rotary_dim / 2 ||
      (round_robin && std::count(op.split.begin(), end, 0) != 0)) {
    refuse("split is [{}], but must deal out the {} pairs of rotary_dim {}",
           fmt::join(op.split.begin(), end, ", "), op.rotary_dim / 2, op.rotary_dim);
  }
}

void require_dtype(DType dtype, DTypeSet allowed, const char* role) {
  if (!allowed.has(dtype)) {
    fail(ErrorCode::invalid_type, "the {} dtype is {}, but must be {}", role, name_of(dtype),
         allowed.text());
  }
}

void validate_types(const Operation& op) {
  for (const TensorTypes& types : op.types) {
    require_dtype(types.input, kInputTypes, "input");
    require_dtype(types.output, op.norm_backward ? kInputTypes : kOutputTypes, "output");
    require_dtype(types.weight, kRealTypes, "weight");
    if (op.norm == NormScope::none && types.weight != TensorTypes{}.weight) {
      refuse("a weight dtype needs a norm");
    }
  }
  require_dtype(op.table_dtype, kRealTypes, "table");
}

void validate_combination(const Operation& op) {
  if (op.per_channel && op.table != TableKind::cos_sin && op.table != TableKind::angles) {
    refuse("only cos/sin and angle tables have a column per channel");
  }
  if (op.per_head && op.table == TableKind::frequencies)
    refuse("frequencies are the same for all heads");
  if (op.strided_table && op.table == TableKind::complex) {
    refuse("a strided complex table is read as a strided cos/sin table; name that");
  }
  if (op.norm != NormScope::none && op.head_map != HeadMap::same) {
    refuse("a kernel with a norm neither repeats nor sums heads");
  }
  if (op.norm_backward && (op.norm == NormScope::none || op.slots)) {
    refuse("the backward of a norm needs a norm, and writes to no slots");
  }
}

}  // namespace

void validate(const Spec& spec) {
  const Operation& op = spec.operation;
  validate_channels(op);
  validate_axes(op);
  validate_types(op);
  validate_combination(op);
  if (!std::has_single_bit(op.width) || op.width > widest_access(op)) {
    refuse("the access width is {}, but must be a power of two up to {}", op.width,
           widest_access(op));
  }
  const int heads = spec.knobs.heads_per_thread;
  if (heads < 1 || heads > kMaxHeadsPerThread) {
    refuse("heads per thread is {}, but must be 1 to {}", heads, kMaxHeadsPerThread);
  }
}

int widest_access(const Operation& operation) {
  int bytes = 1;
  for (const TensorTypes& types : operation.types) {
    bytes = std::max({bytes, size_of(types.input), size_of(types.output)});
  }
  const bool interleaved = operation.pairing == Pairing::interleaved;
  const unsigned boundaries = operation.head_dim | operation.rotary_offset |
                              (operation.rotary_dim >> (interleaved ? 0 : 1)) | (16 / bytes);
  return 1 << std::countr_zero(boundaries);
}

int distinct_types(const Operation& operation) {
  int count = kMaxTensors;
  while (count > 1 && operation.types[count - 1] == operation.types[count - 2]) --count;
  return count;
}

Lanes lanes_of(const Operation& operation) {
  // All divisors here are powers of two; shifts keep this cheap enough for every call.
  Lanes lanes{};
  lanes.parts = operation.pairing == Pairing::half_split || operation.width == 1 ? 2 : 1;
  const unsigned values = lanes.parts * operation.width;
  const int shift = std::countr_zero(values);
  lanes.pairs = static_cast<int>(values / 2);
  unsigned boundaries = operation.axis_order == AxisOrder::round_robin ? 1 : lanes.pairs;
  for (const unsigned section : operation.split) boundaries |= section;
  lanes.run = 1 << std::countr_zero(boundaries);
  lanes.rotary = operation.rotary_dim >> shift;
  lanes.total = static_cast<int>((operation.head_dim + values - 1) >> shift);
  lanes.threads = operation.norm == NormScope::none
                      ? lanes.total
                      : std::min(static_cast<int>(std::bit_ceil<unsigned>(lanes.total)), 32);
  return lanes;
}

bool can_serve(const Spec& spec, std::int64_t heads) {
  const std::int64_t per_thread = spec.knobs.heads_per_thread;
  if (spec.operation.norm != NormScope::across_heads || per_thread == 1) return true;
  if (spec.operation.norm_backward && heads * spec.operation.head_dim > kMostSharedSums)
    return false;
  return heads <= kMaxBlockSize / lanes_of(spec.operation).threads * per_thread;
}

int table_run(const Operation& operation, const Lanes& lanes) {
  if (operation.table == TableKind::matrices) return 4 * lanes.run;
  const bool partners_adjacent = operation.per_channel && operation.pairing == Pairing::interleaved;
  return operation.table == TableKind::complex || partners_adjacent ? 2 * lanes.run : lanes.run;
}

}  // namespace ropejit
