#include "generator/spec.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/dtype.hpp"
#include "base/fail.hpp"
#include "base/text.hpp"
#include "generator/schedule.hpp"
#include "generator/words.hpp"

namespace ropejit {
namespace {

void validate_channels(const Channels& channels, bool must_rotate) {
  if (channels.head_dim < 2 || channels.head_dim > kMaxHeadDim) {
    refuse("head_dim is {}, but must be 2 to {}", channels.head_dim, kMaxHeadDim);
  }
  if ((must_rotate && channels.rotary_dim < 2) || channels.rotary_dim % 2 != 0) {
    refuse("rotary_dim is {}, but must be even and positive", channels.rotary_dim);
  }
  if (channels.rotary_offset + channels.rotary_dim > channels.head_dim) {
    refuse("rotary_dim is {} from rotary_offset {}, but head_dim is {}", channels.rotary_dim,
           channels.rotary_offset, channels.head_dim);
  }
}

void validate_tensors(const Operation& op) {
  const Channels& widest = op.widest_window();
  const bool by_axis = widest.pairing == Pairing::half_by_axis;
  for (const TensorSpec& tensor : op.tensors) {
    const Channels& own = tensor.channels;
    validate_channels(own, &own == &widest && op.table != TableKind::none);
    if (own.pairing != widest.pairing || own.sections != widest.sections ||
        (tensor.norm != NormScope::none && tensor.norm != op.shared_norm())) {
      refuse("the tensors of a kernel must have the same pairing, and the same norm or none");
    }
    if (by_axis && own.rotary_dim != 0 && own.rotary_dim != widest.rotary_dim)
      refuse("pairs within sections need one rotary_dim for all tensors");
  }
  const auto& sections = widest.sections;
  if (std::accumulate(sections.begin(), sections.end(), 0) != (by_axis ? widest.pairs() : 0) ||
      (by_axis && op.axes > 1 && (sections != op.split || op.axis_order != AxisOrder::sections))) {
    refuse("half_by_axis needs a split in sections that deals out the {} pairs", widest.pairs());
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
  const Channels& channels = op.widest_window();
  if (std::accumulate(op.split.begin(), end, 0) != channels.pairs() ||
      (round_robin && std::count(op.split.begin(), end, 0) != 0)) {
    refuse("split is [{}], but must deal out the {} pairs of rotary_dim {}",
           fmt::join(op.split.begin(), end, ", "), channels.pairs(), channels.rotary_dim);
  }
}

void require_dtype(DType dtype, DTypeSet allowed, const char* role) {
  if (!allowed.has(dtype)) {
    fail(ErrorCode::invalid_type, "the {} dtype is {}, but must be {}", role, name_of(dtype),
         allowed.text());
  }
}

void validate_types(const Operation& op) {
  for (const TensorSpec& tensor : op.tensors) {
    require_dtype(tensor.input, op.shift ? kOutputTypes : kInputTypes, "input");
    require_dtype(tensor.output, op.backward ? kInputTypes : kOutputTypes, "output");
    for (const VectorWord& vector : kVectorWords) {
      const std::optional<DType>& dtype = tensor.vectors[vector.place];
      const std::string role = lowercase(vector.type);
      if (dtype) require_dtype(*dtype, kRealTypes, role.c_str());
      const bool normed = tensor.norm != NormScope::none;
      if (vector.of_norm() && dtype && !normed) refuse("a {} dtype needs a norm", role);
      if (vector.place == kernel::kWeight && !dtype && normed)
        refuse("a norm needs a weight dtype");
      if (dtype && op.backward && !vector.of_norm()) refuse("a backward reads no {}", role);
    }
  }
  require_dtype(op.table_dtype, kRealTypes, "table");
}

void validate_no_rotation(const Operation& op) {
  const Channels& channels = op.widest_window();
  if (op.shared_norm() == NormScope::none) refuse("a kernel without a table needs a norm");
  if (channels.rotary_dim != 0 || channels.pairing != Pairing::interleaved ||
      op.positions != PositionKind::linear || op.table_dtype != DType::fp32 || op.conjugate ||
      op.per_head || op.strided_table || op.norm_after || op.rounding != Rounding::once) {
    refuse("a kernel without a table has no window, positions or other options of a rotation");
  }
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
  if (op.shared_norm() != NormScope::none && op.head_map != HeadMap::same) {
    refuse("a kernel with a norm neither repeats nor sums heads");
  }
  if (op.shared_norm() == NormScope::none && (op.norm_kind != NormKind::rms || op.norm_after))
    refuse("a norm's kind and place need a norm");
  if (op.head_vectors && op.shared_norm() != NormScope::per_head)
    refuse("weights for each head need a norm per head");
  if (op.fractional && (op.positions != PositionKind::grid || op.table != TableKind::frequencies))
    refuse("fractional steps need a grid and frequencies");
  if (op.backward && op.rounding != Rounding::once) refuse("the backward of a norm rounds once");
  if (op.table == TableKind::none) validate_no_rotation(op);
  if (op.backward && (op.shared_norm() == NormScope::none || op.slots)) {
    refuse("the backward of a norm needs a norm, and writes to no slots");
  }
}

void validate_outputs(const Operation& op) {
  if (op.page_table && !op.slots) refuse("a page table needs slots");
  const auto is_scaled = [](const TensorSpec& tensor) { return kScaledTypes.has(tensor.output); };
  if (op.head_scales && std::ranges::none_of(op.tensors, is_scaled))
    refuse("scales for each head need an 8-bit output");
  if (!op.many_tensors && distinct_tensors(op) > kernel::kUsualPlaces)
    refuse("more than {} tensors need a kernel for many tensors", kernel::kUsualPlaces);
  if (op.scale_span == ScaleSpan::sequence && !op.finds_scales())
    refuse("a span of scales needs dynamic scales");
  if (op.write_back && (op.backward || op.widest_window().reorders()))
    refuse("a backward, or a pairing that moves channels, cannot write back");
  if (op.write_back && op.scale_span == ScaleSpan::sequence)
    refuse("a kernel with scales over sequences cannot write back");
  for (const TensorSpec& tensor : op.tensors) {
    const int blocks = tensor.scale_blocks;
    if (blocks == 0) continue;
    if (!is_scaled(tensor)) refuse("dynamic scales need an 8-bit output");
    const int most = op.scale_span == ScaleSpan::sequence ? 1 : kMaxScaleBlocks;
    if (blocks > most || tensor.channels.head_dim % blocks != 0) {
      refuse("a head has {} scales, but they must be at most {} and divide head_dim {}", blocks,
             most, tensor.channels.head_dim);
    }
  }
}

void validate_hadamard(const Operation& op) {
  for (const TensorSpec& tensor : op.tensors) {
    if (tensor.hadamard == Hadamard::none) continue;
    if (!std::has_single_bit(tensor.channels.head_dim))
      refuse("head_dim is {}, but hadamard needs a power of two", tensor.channels.head_dim);
    if (op.shared_norm() != NormScope::none && (tensor.hadamard == Hadamard::before) != op.backward)
      refuse("a Hadamard transform comes after a norm, and so before the backward of one");
  }
}

void validate_shift(const Operation& op) {
  const TensorSpec& keys = op.tensors[0];
  if (op.positions != PositionKind::ids || op.table != TableKind::frequencies || !op.slots)
    refuse("a shift has ids, frequencies and slots");
  if (keys.input != keys.output) refuse("a shift keeps the keys' dtype");
  if (op.shared_norm() != NormScope::none || op.head_map != HeadMap::same || op.conjugate ||
      op.head_scales || op.many_tensors || op.write_back || op.rounding != Rounding::once ||
      op.scale_span != ScaleSpan::token || keys.channels.reorders() ||
      keys.hadamard == Hadamard::before || distinct_tensors(op) > 1) {
    refuse("a shift has one kind of keys, and no other stages than dynamic scales and hadamard");
  }
}

}  // namespace

void validate_whole_heads(const Operation& op) {
  for (const TensorSpec& tensor : op.tensors) {
    if (!tensor.needs_whole_head()) continue;
    const Lanes lanes = lanes_of(op, tensor.channels);
    const int most = kWarpSize * lanes.parts * lanes.width;
    if (lanes.total > kWarpSize) {
      const bool scales = tensor.hadamard == Hadamard::none;
      fail(ErrorCode::unsupported,
           "head_dim is {}, but with these windows and this alignment {} takes at most {} "
           "channels; align the tensors to 16 bytes{}",
           tensor.channels.head_dim, scales ? "a dynamic scale" : "hadamard", most,
           scales ? ", or pass parts of a head as tensors" : "");
    }
    if (schedule_of(op).team == Team::token && !std::has_single_bit<unsigned>(lanes.total)) {
      fail(ErrorCode::unsupported,
           "head_dim is {}, but a dynamic scale beside a norm across heads needs a power of two",
           tensor.channels.head_dim);
    }
  }
}

void validate(const Spec& spec) {
  const Operation& op = spec.operation;
  validate_tensors(op);
  validate_axes(op);
  validate_types(op);
  validate_combination(op);
  validate_outputs(op);
  if (op.shift) validate_shift(op);
  if (!std::has_single_bit(op.width) || op.width > widest_access(op)) {
    refuse("the access width is {}, but must be a power of two up to {}", op.width,
           widest_access(op));
  }
  validate_hadamard(op);
  validate_whole_heads(op);
  if (spec.knobs.small && !schedule_of(op).takes_any_heads_per_thread())
    refuse("a norm across heads and the backward of a norm have no small variant");
  const int heads = spec.knobs.heads_per_thread;
  if (heads < 1 || heads > kMaxHeadsPerThread) {
    refuse("heads per thread is {}, but must be 1 to {}", heads, kMaxHeadsPerThread);
  }
}

int widest_access(const Operation& operation) {
  int bytes = 2;  // Sixteen 8-bit channels would take too many registers.
  unsigned boundaries = 0;
  for (const TensorSpec& tensor : operation.tensors) {
    bytes = std::max({bytes, size_of(tensor.input), size_of(tensor.output)});
    boundaries |= tensor.channels.boundaries();
    if (tensor.scale_blocks > 1) boundaries |= tensor.channels.head_dim / tensor.scale_blocks;
  }
  return 1 << std::countr_zero(boundaries | (16 / bytes));
}

DType step_type(DType input, TableKind table, DType table_dtype) {
  if (table == TableKind::angles || table == TableKind::frequencies) return DType::fp32;
  return table_dtype == input || table_dtype == DType::fp64 ? table_dtype : DType::fp32;
}

int distinct_tensors(const Operation& operation) {
  int count = kMaxTensors;
  while (count > 1 && operation.tensors[count - 1] == operation.tensors[count - 2]) --count;
  return count;
}

std::optional<Operation> backward_of(const Operation& forward) {
  if (forward.slots || forward.write_back || forward.backward) return std::nullopt;
  Operation op = forward;
  op.conjugate = !op.conjugate && op.table != TableKind::none;
  op.backward = op.shared_norm() != NormScope::none;
  if (op.backward) op.rounding = Rounding::once;
  if (op.head_map != HeadMap::same) {
    op.head_map = op.head_map == HeadMap::sum ? HeadMap::repeat : HeadMap::sum;
  }
  for (TensorSpec& tensor : op.tensors) {
    if (!kInputTypes.has(tensor.output)) return std::nullopt;
    std::swap(tensor.input, tensor.output);
    tensor.channels = tensor.channels.reversed();
    tensor.hadamard = reversed(tensor.hadamard);
    for (const VectorWord& vector : kVectorWords) {
      if (!vector.of_norm()) tensor.vectors[vector.place].reset();
    }
  }
  return op;
}

}  // namespace ropejit
