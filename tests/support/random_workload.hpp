#pragma once

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "base/axes.hpp"
#include "base/dtype.hpp"
#include "base/text.hpp"
#include "measure/workload.hpp"

namespace ropejit::test {

inline std::uint32_t count_seeds() {
  const char* chosen = std::getenv("ROPE_JIT_TEST_SEEDS");
  return parse_integer<std::uint32_t>(chosen != nullptr ? chosen : "").value_or(32);
}

/// Tests that draw the same seed then share its kernel, which is slow to compile.
inline Knobs knobs_of(std::uint32_t seed) {
  return {static_cast<std::uint8_t>(1 + seed / 4 % 4), static_cast<CacheHints>(seed / 3 % 4)};
}

/// A small workload with every option drawn at random.
class RandomWorkload {
 public:
  /// Stages that few of the usual draws could have. Their heads may be too wide for a warp.
  enum class With : std::uint8_t { any, hadamard, shift };

  explicit RandomWorkload(std::uint32_t seed, With with = With::any) : random_(seed), with_(with) {
    workload.scramble = seed + 1;
    draw_channels();
    draw_positions();
    draw_table();
    draw_tensors();
    draw_memory();
    draw_types();
    // A generator of their own leaves the other options of a seed as they are.
    random_.seed(~seed);
    if (seed % 3 != 0) draw_stages();
    random_.seed(seed + (1U << 31));
    if (seed % 5 >= 3) draw_serving();
    if (with == With::hadamard) draw_hadamard();
    if (with == With::shift) draw_shift();
  }

  Workload workload;

 private:
  int below(int count) { return static_cast<int>(random_() % count); }
  bool one_in(int count) { return below(count) == 0; }
  template <class T>
  T any(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }

  void draw_channels() {
    channels_.head_dim =
        any<std::uint16_t>({2, 5, 16, 32, 46, 64, 64, 72, 80, 96, 128, 128, 128, 192, 512, 1024});
    if (with_ == With::hadamard)
      channels_.head_dim = any<std::uint16_t>({2, 8, 32, 64, 64, 128, 128, 256});
    channels_.rotary_dim = channels_.head_dim / 2 * 2;
    if (one_in(3)) {
      const int unit = channels_.head_dim % 16 == 0 && !one_in(3) ? 16 : 2;
      channels_.rotary_dim = unit * (1 + below(channels_.head_dim / unit));
      channels_.rotary_offset = any({0, channels_.head_dim - channels_.rotary_dim,
                                     below(channels_.head_dim - channels_.rotary_dim + 1)});
    }
    if (with_ == With::hadamard && channels_.head_dim > 2 && one_in(3)) {
      channels_.rotary_dim = channels_.head_dim / 2;
      channels_.rotary_offset = below(2) * channels_.rotary_dim;
    }
    channels_.pairing = any({Pairing::half_split, Pairing::interleaved});
    op_.conjugate = one_in(2);
    op_.width = 1;
  }

  void draw_positions() {
    op_.positions =
        any({PositionKind::linear, PositionKind::packed, PositionKind::grid, PositionKind::ids});
    workload.batch = op_.positions == PositionKind::packed ? 1 : any({1, 2, 3, 11});
    workload.tokens = 1 + below(workload.batch > 3 || channels_.head_dim > 200 ? 6 : 20);
    workload.sequences = 1 + below(6);
    workload.offset = op_.positions != PositionKind::ids && one_in(2) ? below(9) : 0;
    workload.token_offset = one_in(4) ? below(9) : 0;
    int pairs = channels_.rotary_dim / 2;
    const bool may_split =
        op_.positions == PositionKind::grid || op_.positions == PositionKind::ids;
    if (!may_split || pairs < 4 || one_in(4)) return;
    op_.axes = 2 + below(3);
    op_.axis_order = one_in(3) ? AxisOrder::round_robin : AxisOrder::sections;
    const int unit = pairs >= 32 && one_in(2) ? 8 : 1;
    for (int a = op_.axes - 1; a > 0; --a) {
      op_.split[a] = unit * (1 + below(pairs / unit / (a + 1)));
      pairs -= op_.split[a];
    }
    op_.split[0] = pairs;
    if (op_.axis_order != AxisOrder::round_robin) return;
    const PerAxis wanted(op_.split.begin(), op_.split.begin() + op_.axes);
    std::ranges::copy(pairs_dealt(wanted, channels_.pairs()), op_.split.begin());
  }

  void draw_table() {
    op_.table = any({TableKind::cos_sin, TableKind::cos_sin, TableKind::complex, TableKind::angles,
                     TableKind::matrices, TableKind::frequencies});
    op_.table_dtype = any({DType::fp16, DType::bf16, DType::fp32, DType::fp32, DType::fp64});
    op_.per_channel =
        (op_.table == TableKind::cos_sin || op_.table == TableKind::angles) && one_in(2);
    op_.per_head = op_.table != TableKind::frequencies && one_in(6);
    op_.strided_table = op_.table != TableKind::complex && one_in(5);
    workload.packed_table = one_in(3);
  }

  void draw_tensors() {
    norm_ = any({NormScope::none, NormScope::none, NormScope::none, NormScope::per_head,
                 NormScope::across_heads});
    op_.backward = norm_ != NormScope::none && one_in(2);
    op_.slots = !op_.backward && one_in(5);
    if (norm_ == NormScope::none && !op_.per_head)
      op_.head_map = any({HeadMap::same, HeadMap::same, HeadMap::repeat, HeadMap::sum});
    workload.fan = 2 + below(3);
    op_.grouped = one_in(4);
    workload.heads.assign(1 + below(4), 0);
    for (std::int64_t& heads : workload.heads) {
      heads = (1 + below(5)) * (op_.grouped ? 2 : 1) *
              (op_.head_map == HeadMap::sum ? workload.fan : 1);
      if (op_.per_head) heads = workload.heads[0];
    }
    workload.copied = workload.heads.size() > 1 && one_in(2) ? 1 : 0;
  }

  void draw_memory() {
    workload.layout = any({Layout::bshd, Layout::bhsd, Layout::sbhd});
    workload.fused = op_.grouped || one_in(4);
    workload.in_place = op_.head_map == HeadMap::same && !op_.slots && one_in(3);
    workload.shift = one_in(5) ? any({1, 2, 4}) : 0;
    workload.padding = any({0, 0, 0, 8, 16, 3});
    workload.channel_stride = one_in(8) ? any({2, 3}) : 1;
  }

  void draw_types() {
    const auto input = [&] { return any({DType::fp16, DType::bf16, DType::bf16, DType::fp32}); };
    const bool mixed = one_in(3) && !(workload.fused && op_.backward);
    for (std::size_t i = 0; i < op_.tensors.size(); ++i) {
      TensorSpec& tensor = op_.tensors[i];
      if (i > 0) tensor = op_.tensors[i - 1];
      tensor.channels = channels_;
      tensor.norm = norm_;
      if (i > 0 && (!mixed || i >= workload.heads.size())) continue;
      if (i == 0 || !workload.fused) tensor.input = input();
      tensor.output = workload.in_place ? tensor.input
                                        : any({tensor.input, tensor.input, input(),
                                               op_.backward ? tensor.input : DType::fp8_e4m3});
      if (norm_ != NormScope::none)
        tensor.vectors[kernel::kWeight] = any({DType::fp16, DType::bf16, DType::fp32, DType::fp64});
    }
  }

  void draw_stages() {
    if (norm_ != NormScope::none) draw_norm();
    if (!op_.backward && one_in(3)) op_.rounding = Rounding::stepwise;
    op_.fractional = op_.positions == PositionKind::grid && op_.table == TableKind::frequencies;
    if (!op_.slots && !workload.fused && workload.heads.size() > 1 && one_in(2))
      workload.first_stream = 1 + below(static_cast<int>(workload.tokens));
    if (norm_ != NormScope::none && one_in(6)) {
      leave_out_rotation();
    } else if (one_in(2)) {
      draw_pairing();
    }
    if (!workload.fused && one_in(2)) draw_own_channels();
  }

  void draw_norm() {
    op_.norm_kind = any({NormKind::rms, NormKind::layer, NormKind::layer, NormKind::l2});
    op_.norm_after = one_in(3);
    op_.head_vectors = norm_ == NormScope::per_head && workload.heads[0] > 1 && one_in(2);
    workload.norm_on_copied = one_in(2);
    const auto bias = any<std::optional<DType>>({std::nullopt, DType::bf16, DType::fp32});
    for (TensorSpec& tensor : op_.tensors) tensor.vectors[kernel::kBias] = bias;
    if (workload.heads.size() == 1 || !one_in(4)) return;
    op_.tensors[1].norm = NormScope::none;
    op_.tensors[1].vectors = {};
  }

  void leave_out_rotation() {
    Operation plain;
    plain.tensors = op_.tensors;
    for (TensorSpec& tensor : plain.tensors) {
      tensor.channels = {tensor.channels.head_dim, 0, 0, Pairing::interleaved};
    }
    plain.table = TableKind::none;
    plain.norm_kind = op_.norm_kind;
    plain.head_vectors = op_.head_vectors;
    plain.backward = op_.backward;
    plain.grouped = op_.grouped;
    plain.slots = op_.slots;
    plain.width = 1;
    op_ = plain;
  }

  void draw_pairing() {
    const bool has_one_coordinate =
        op_.positions == PositionKind::linear || op_.positions == PositionKind::packed;
    if (op_.axis_order == AxisOrder::sections && (workload.in_place || one_in(2))) {
      const auto pairs = static_cast<std::uint16_t>(channels_.pairs());
      const auto first = static_cast<std::uint16_t>(has_one_coordinate ? (pairs + 1) / 2 : pairs);
      channels_.pairing = Pairing::half_by_axis;
      channels_.sections = {first, static_cast<std::uint16_t>(pairs - first)};
      if (op_.axes > 1) channels_.sections = op_.split;
    } else if (!workload.in_place) {
      channels_.pairing = any({Pairing::interleaved_to_half, Pairing::half_to_interleaved});
    }
    op_.share(channels_);
  }

  void draw_own_channels() {
    for (std::size_t i = 1; i < op_.tensors.size(); ++i) {
      Channels& own = op_.tensors[i].channels;
      if (i >= workload.heads.size()) {
        own = op_.tensors[i - 1].channels;
        continue;
      }
      if (own.rotary_dim > 16 && own.pairing != Pairing::half_by_axis && one_in(3))
        own.rotary_dim -= 16;
      own.rotary_offset = own.rotary_dim == 0 ? 0 : any<std::uint16_t>({0, 0, 8, 64});
      const int least = std::max<int>(own.rotary_offset + own.rotary_dim, 2);
      if (least > kMaxHeadDim - 16) own.rotary_offset = 0;
      own.head_dim = std::min<int>(least + any({0, 0, 16, 70}), kMaxHeadDim);
    }
  }

  void draw_serving() {
    if (one_in(2)) workload.heads.resize(5 + below(2), workload.heads.back());
    op_.many_tensors = workload.heads.size() > kernel::kUsualPlaces;
    if (op_.backward || workload.in_place) return;
    op_.slots = op_.page_table = workload.first_stream == 0 && !one_in(3);
    op_.head_scales = one_in(2);
    const DType type = any({DType::fp8_e4m3, DType::fp8_e5m2, DType::int8});
    const std::size_t first = workload.heads.size() > 1 ? below(2) : 0;
    for (std::size_t i = first; i < kMaxTensors; ++i) op_.tensors[i].output = type;
    if (op_.head_map != HeadMap::same) return;
    op_.write_back = !channels_.reorders() && op_.table != TableKind::none && one_in(2);
    // Such heads fit a warp at any alignment.
    const auto fits = [&](const TensorSpec& tensor) {
      const unsigned channels = tensor.channels.head_dim;
      return channels <= 64 && (norm_ != NormScope::across_heads || std::has_single_bit(channels));
    };
    if (!std::ranges::all_of(op_.tensors, fits)) return;
    if (!op_.write_back && one_in(2)) op_.scale_span = ScaleSpan::sequence;
    const int wanted = op_.scale_span == ScaleSpan::sequence ? 1 : any({1, 2, 4});
    for (std::size_t i = first; i < kMaxTensors; ++i)
      op_.tensors[i].scale_blocks = std::gcd<int>(wanted, op_.tensors[i].channels.head_dim);
  }

  void draw_hadamard() {
    const bool before = norm_ == NormScope::none ? one_in(3) : op_.backward;
    const std::size_t count = workload.heads.size() > 1 && one_in(3) ? 1 : kMaxTensors;
    for (TensorSpec& tensor : std::span(op_.tensors).first(count)) {
      if (std::has_single_bit(tensor.channels.head_dim))
        tensor.hadamard = before ? Hadamard::before : Hadamard::after;
    }
    op_.width = widest_access(op_);
  }

  /// Keeps the channels and the memory that were drawn.
  void draw_shift() {
    Operation shift{.positions = PositionKind::ids,
                    .table = TableKind::frequencies,
                    .slots = true,
                    .shift = true};
    shift.split = op_.split;
    shift.axes = op_.axes;
    shift.axis_order = op_.axis_order;
    shift.table_dtype = op_.table_dtype;
    shift.strided_table = op_.strided_table;
    shift.page_table = one_in(3);
    TensorSpec keys{.channels = channels_};
    if (channels_.reorders() || (channels_.pairing == Pairing::half_by_axis && op_.axes == 1))
      keys.channels = {channels_.head_dim, channels_.rotary_dim, channels_.rotary_offset};
    keys.input = keys.output = any({DType::fp16, DType::bf16, DType::fp32, DType::fp8_e4m3,
                                    DType::fp8_e4m3, DType::fp8_e5m2, DType::int8});
    if (size_of(keys.input) == 1 && !one_in(3))
      keys.scale_blocks = std::gcd<int>(any({1, 2, 4, 8}), channels_.head_dim);
    if (std::has_single_bit(channels_.head_dim) && one_in(3)) keys.hadamard = Hadamard::after;
    shift.tensors.fill(keys);
    shift.width = widest_access(shift);
    op_ = shift;
    workload.in_place = one_in(2);
  }

  std::mt19937 random_;
  With with_;
  Channels channels_;
  NormScope norm_ = NormScope::none;
  Operation& op_ = workload.operation;
};

}  // namespace ropejit::test
