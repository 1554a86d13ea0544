#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ropejit/coefficients.hpp"
#include "ropejit/positions.hpp"
#include "ropejit/tensor.hpp"

namespace ropejit {

inline constexpr std::size_t kMaxTensors = 6;
inline constexpr std::int64_t kMaxHeadDim = 1024;

/// The order of batch, sequence (tokens), heads and head_dim in a shape. Strides are free.
///
/// A tensor of three dimensions is [tokens, heads, head_dim], and bhsd is refused where it could
/// only be meant for such tensors. One of five has [groups, heads per group] in the place of heads.
enum class Layout : std::uint8_t { bshd, bhsd, sbhd };

enum class Pairing : std::uint8_t {
  half_split,   ///< Channel j pairs with j + rotary_dim / 2.
  interleaved,  ///< Channel 2j pairs with 2j + 1.
  /// Half-split within each section of `Call::split`, whatever the kind of positions.
  half_by_axis,
  /// Read as the first and written as the second, so never in place. A table with a column per
  /// channel is in half-split order, and a tensor that does not rotate keeps its order.
  interleaved_to_half,
  half_to_interleaved,
};

enum class Rounding : std::uint8_t {
  once,  ///< Arithmetic is fp32, and only the output is rounded.
  /// As PyTorch computes x * cos + partner * sin: each product and the sum are rounded to the type
  /// that holds both the input's and the table's. A norm before it is rounded to the input's.
  stepwise,
};

/// How `Call::split` deals pairs to axes.
enum class AxisOrder : std::uint8_t {
  sections,     ///< The first split[0] pairs take axis 0, the next split[1] axis 1, and so on.
  round_robin,  ///< Of n axes, pair j takes a = j % n if j < n * split[a], and else axis 0.
};

enum class NormScope : std::uint8_t { none, per_head, across_heads };

enum class NormKind : std::uint8_t {
  rms,    ///< x / sqrt(mean(x^2) + epsilon)
  layer,  ///< The same of x - mean(x).
  l2,     ///< x / max(sqrt(sum(x^2)), epsilon)
};

/// The normalised value is multiplied by weight + weight_offset, and then gets the bias.
struct Norm {
  NormScope scope = NormScope::none;
  double epsilon = 1e-6;
  double weight_offset = 0.0;
  NormKind kind = NormKind::rms;
  bool after_rotation = false;
};

/// Where the orthonormal Walsh-Hadamard transform, in Sylvester's order, is applied to each head.
/// head_dim must be a power of two.
enum class Hadamard : std::uint8_t {
  none,
  after,   ///< After the rotation and the norm, and before any scale.
  before,  ///< Before the rotation, and with no norm. With `conjugate` it undoes `after`.
};

/// One tensor on its way through the kernel.
///
/// `output` is the very view of `input` (in place), or shares no element with anything else in
/// the call.
struct Operand {
  Tensor input{};   ///< fp16, bf16 or fp32.
  Tensor output{};  ///< fp16, bf16, fp32, fp8_e4m3, fp8_e5m2 or int8.
  /// False for a tensor that is only copied, such as v: no norm and no rotation.
  bool rotate = true;
  /// Optional, any float type, dense: [head_dim], or heads * head_dim elements across heads. A norm
  /// per head takes that many too, if all weights and biases of the call have them.
  Tensor norm_weight{};
  /// `output` is a cache whose rows `Call::slots` chooses.
  bool to_slots = false;
  /// An 8-bit output holds result / (scale * scale_tensor), rounded to nearest even and saturated
  /// at its finite range. NaN stays NaN, and in int8 becomes 0.
  double scale = 1.0;
  Tensor scale_tensor{};  ///< Optional, fp32, on the tensors' device: one element, or [heads].
  Tensor norm_bias{};     ///< Optional, shaped like the weight.
  /// Whether `Call::norm` applies. By default it does to a tensor that rotates.
  std::optional<bool> normalise{};
  /// In the place of the call's. A window narrower than the table takes its first pairs.
  std::optional<std::int64_t> rotary_dim{};
  std::optional<std::int64_t> rotary_offset{};
  /// Added to `Shard::token_offset`. With it, a tensor may have a number of tokens of its own: a k
  /// longer than q, or one of several streams whose outputs are parts of one tensor.
  std::optional<std::int64_t> token_offset{};
  /// `input` gets the result too, in its own dtype, unscaled and whatever its slot.
  bool write_back = false;
  /// Optional, fp32, written, in the place of a given scale: what the call finds to divide an 8-bit
  /// output by. It is shaped like the output, and a cache if that is, but ends in the number of
  /// equal blocks of channels that have a scale each. Over whole sequences it is [batch, groups],
  /// for equal groups of neighbouring heads.
  Tensor dynamic_scale{};
  /// The output's heads, where they are not the input's. With r times as many, it gets each head r
  /// times in a row; with 1/r of them, the sum of each r in a row.
  std::optional<std::int64_t> out_heads{};
  Hadamard hadamard = Hadamard::none;
};

/// The tokens that share a dynamic scale. A whole sequence takes a second pass over the input.
enum class ScaleSpan : std::uint8_t { token, sequence };

/// A dynamic scale is the largest magnitude among its values over the largest of the output's type,
/// and at least `floor`. An infinity makes it NaN, and so does a NaN that an int8 output would
/// hide.
struct DynamicScaling {
  ScaleSpan span = ScaleSpan::token;
  double floor = 0x1p-126;
  bool power_of_two = false;  ///< It is then rounded up to one.

  bool operator==(const DynamicScaling& other) const {
    return span == other.span && floor == other.floor && power_of_two == other.power_of_two;
  }
  bool operator!=(const DynamicScaling& other) const { return !(*this == other); }
};

/// The pages of each sequence. With them a slot counts through its token's sequence: in pages of P
/// rows, slot s is row s % P of the sequence's page s / P. A token writes nothing if its sequence
/// or its page is negative. A sequence, an entry of the table or a page past the last is an error.
struct Pages {
  /// [sequences, pages of each], or with `bounds` all sequences' pages in one dimension.
  Tensor table{};
  Tensor bounds{};     ///< Optional, [sequences + 1]: where each one's pages start in `table`.
  Tensor sequences{};  ///< Optional, shaped like the slots. By default a sample is a sequence.
};

/// One launch's worth of work. All operands share batch and device.
struct Call {
  SmallList<Operand, kMaxTensors> tensors{};
  /// With a norm they may be left out, and then nothing rotates.
  Coefficients coefficients{};
  Positions positions{};
  /// Pairs per axis, adding up to rotary_dim / 2, or their channels. Empty means one axis.
  PerAxis split{};
  Pairing pairing = Pairing::half_split;
  /// Apply the transpose of each pair's matrix: the backward, and for a rotation the inverse.
  bool conjugate = false;
  Layout layout = Layout::bshd;
  /// Channels [rotary_offset, rotary_offset + rotary_dim) rotate and the rest are copied.
  /// A rotary_dim of 0 takes the width from the coefficients.
  std::int64_t rotary_dim = 0;
  std::int64_t rotary_offset = 0;
  AxisOrder axis_order = AxisOrder::sections;
  Shard shard{};
  TokenRange token_range{};
  Norm norm{};
  /// [tokens] or [batch, tokens]: the row that each token takes in every output marked
  /// `to_slots`. Rows count through a cache's batch (pages) and tokens (rows of a page). A
  /// negative slot marks padding, and one past the cache is an error. Slots that write must differ.
  Tensor slots{};
  Rounding rounding = Rounding::once;
  /// That of the caches, where it is not `layout`: bshd has a page's tokens first, bhsd its heads.
  std::optional<Layout> cache_layout{};
  Pages pages{};
  DynamicScaling scaling{};
  /// False does for this call what it does in `Options` for all.
  bool dependent_launch = true;
};

/// The gradients of one `Operand`.
struct Gradient {
  Tensor output{};       ///< Given: the gradient of the operand's output.
  Tensor input{};        ///< Written: that of its input, in the input's shape and dtype.
  Tensor norm_weight{};  ///< Optional, written: that of its weight, dense, in the weight's dtype.
  Tensor norm_bias{};    ///< The same for its bias.
};

using Gradients = SmallList<Gradient, kMaxTensors>;

}  // namespace ropejit
