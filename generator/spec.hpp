#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "generator/channels.hpp"
#include "generator/params.hpp"
#include "ropejit/call.hpp"

namespace ropejit {

enum class PositionKind : std::uint8_t { linear, packed, grid, ids };

/// `complex` is cos and sin side by side, in the table's real dtype. With `none`, nothing rotates.
enum class TableKind : std::uint8_t { cos_sin, complex, angles, matrices, frequencies, none };

/// Whether positions pick rows, of which there are only so many.
constexpr bool has_rows(TableKind kind) {
  return kind != TableKind::frequencies && kind != TableKind::none;
}

/// How output heads follow from input heads.
enum class HeadMap : std::uint8_t { same, repeat, sum };

/// The place of the transform in the backward.
constexpr Hadamard reversed(Hadamard place) {
  if (place == Hadamard::none) return place;
  return place == Hadamard::after ? Hadamard::before : Hadamard::after;
}

/// Each asks for what those before it do, and more: to evict the table last from the L2 cache, to
/// evict the inputs first, to evict the outputs first.
enum class CacheHints : std::uint8_t { none, keep_table, stream_loads, stream_both };

/// What is compiled in for one tensor: its channels, its types and its stages.
struct TensorSpec {
  Channels channels{};
  DType input = DType::bf16;
  DType output = DType::bf16;
  NormScope norm = NormScope::none;
  /// By `kernel::Vector`: the dtype of each vector that the kernel can read. A call may omit it.
  std::array<std::optional<DType>, kernel::kVectors> vectors{};
  std::uint8_t scale_blocks = 0;  ///< The dynamic scales of a head.
  Hadamard hadamard = Hadamard::none;

  /// Whether a stage other than a norm combines the channels of a head. It needs them all in one
  /// warp at once.
  [[nodiscard]] bool needs_whole_head() const {
    return scale_blocks != 0 || hadamard != Hadamard::none;
  }

  /// Whether a stage changes the channels around the window too.
  [[nodiscard]] bool changes_all_channels() const {
    return vectors != decltype(vectors){} || norm != NormScope::none || needs_whole_head();
  }

  bool operator==(const TensorSpec&) const = default;
};

/// What a kernel computes and how it may touch memory: all that a call decides.
struct Operation {
  /// By operand. Unused places repeat the last used one, so q alone and q with k share a kernel.
  std::array<TensorSpec, kMaxTensors> tensors{};
  std::array<std::uint16_t, kMaxAxes> split{};  ///< Pairs per axis; zeros with one axis.
  std::uint8_t axes = 1;
  AxisOrder axis_order = AxisOrder::sections;
  bool conjugate = false;
  PositionKind positions = PositionKind::linear;
  TableKind table = TableKind::cos_sin;
  DType table_dtype = DType::fp32;
  bool per_channel = false;    ///< The table has a column per channel, not per pair.
  bool per_head = false;       ///< The table differs between heads.
  bool strided_table = false;  ///< The table is read one element at a time.
  HeadMap head_map = HeadMap::same;
  bool grouped = false;  ///< Some view reaches its heads through two strides.
  bool slots = false;
  bool page_table = false;    ///< Slots count through sequences, whose pages a table lists.
  bool head_scales = false;   ///< Some output has a given scale for each head.
  bool many_tensors = false;  ///< More than `kernel::kUsualPlaces`.
  bool write_back = false;    ///< Some input gets its result too.
  ScaleSpan scale_span = ScaleSpan::token;
  NormKind norm_kind = NormKind::rms;
  bool norm_after = false;    ///< The norm follows the rotation.
  bool head_vectors = false;  ///< A norm per head has a weight and a bias for each head.
  bool fractional = false;    ///< A grid has a shift or a step.
  Rounding rounding = Rounding::once;
  /// Turns cached keys further, by `ids` that are distances. Inputs are caches too, and a Hadamard
  /// transform is undone before it is applied.
  bool shift = false;
  bool backward = false;   ///< Of a norm. Any other backward is a forward with `conjugate`.
  std::uint8_t width = 8;  ///< Channels per access. At 1 the channel stride is free.

  /// The first of the widest windows, which is the table's. All tensors have its pairing.
  [[nodiscard]] const Channels& widest_window() const {
    const auto window = [](const TensorSpec& tensor) { return tensor.channels.rotary_dim; };
    return std::ranges::max_element(tensors, {}, window)->channels;
  }

  /// That of all tensors which have one.
  [[nodiscard]] NormScope shared_norm() const {
    return std::ranges::max_element(tensors, {}, &TensorSpec::norm)->norm;
  }

  [[nodiscard]] bool finds_scales() const {
    return std::ranges::any_of(tensors, [](const TensorSpec& t) { return t.scale_blocks != 0; });
  }

  [[nodiscard]] bool has_hadamard() const {
    const auto has = [](const TensorSpec& tensor) { return tensor.hadamard != Hadamard::none; };
    return std::ranges::any_of(tensors, has);
  }

  void share(const Channels& channels) {
    for (TensorSpec& tensor : tensors) tensor.channels = channels;
  }

  bool operator==(const Operation&) const = default;
};

/// Compiled-in choices that change speed. `keeps_bits` tells whether they change nothing else.
struct Knobs {
  std::uint8_t heads_per_thread = 1;
  CacheHints hints = CacheHints::none;
  /// Leaves out what only large or unusual calls need, and so serves no others: see `Load::plain`.
  bool small = false;

  bool operator==(const Knobs&) const = default;
};

inline constexpr int kMaxHeadsPerThread = 8;
inline constexpr int kMaxScaleBlocks = 16;

/// Everything that the source of one kernel depends on.
struct Spec {
  Operation operation{};
  Knobs knobs{};

  bool operator==(const Spec&) const = default;
};

/// Throws `Error` unless the spec is one that the planner could ask for.
void validate(const Spec& spec);

/// The part of that which a checked call can still fail: a head that is too wide for a warp.
void validate_whole_heads(const Operation& op);

/// The widest `Operation::width` that channels and dtypes allow, given aligned memory.
int widest_access(const Operation& operation);

/// What stepwise rounding rounds a tensor's products and sums to, by PyTorch's promotion.
DType step_type(DType input, TableKind table, DType table_dtype);

/// The number of leading entries of `tensors` that the rest only repeats.
int distinct_tensors(const Operation& operation);

/// What autograd runs for `forward`. Nothing for slots, 8-bit outputs and the backward of a norm.
std::optional<Operation> backward_of(const Operation& forward);

}  // namespace ropejit
