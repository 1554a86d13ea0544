#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ropejit/call.hpp"

namespace ropejit {

/// The keys of one layer, which have been rotated for the positions that they had.
struct Layer {
  /// Of any type and shape that `Operand::output` may have.
  Tensor keys{};
  /// Optional, of the same type: takes the results in the place of `keys`, which it may overlap.
  Tensor out{};
  /// False for a tensor whose rows only move, such as v.
  bool rotate = true;
  /// As in `Operand`. A scale for whole heads commutes with the rotation, so these are only
  /// checked.
  double scale = 1.0;
  Tensor scale_tensor{};
  /// Optional, as in `Operand`, by token. The blocks that have rotated channels get new scales.
  Tensor dynamic_scale{};
  Tensor out_dynamic_scale{};  ///< Those of `out`.
};

/// Moves keys to other positions, by a pure rotation. Channels that do not rotate keep their bits,
/// unless they share a dynamic scale with some that do. The members that `Call` has too describe
/// how the keys were written.
struct Shift {
  std::vector<Layer> layers{};
  Tensor frequencies{};  ///< [pairs], in radians per position.
  /// The distance in positions, of either sign: one number for all axes, or one for each. Results
  /// are accurate for distances up to 2^32.
  PerAxis by{};
  /// In the place of `by`: [rows] or [batch, rows], with several axes after a first dimension for
  /// them. A size of 1 stands for all. It is int32, int64, fp32 or fp64.
  Tensor by_row{};
  /// Optional, [rows] or [batch, rows]: the rows to read, counted as `Call::slots` are. By default
  /// all are read. A negative slot is skipped. Without `out_slots` they must differ.
  Tensor slots{};
  /// Optional: the rows that take the results, if not `slots`. All rows are read before any is
  /// written. A row that is listed twice must take the same row by the same distance.
  Tensor out_slots{};
  Pages pages{};  ///< For both kinds of slots.
  PerAxis split{};
  AxisOrder axis_order = AxisOrder::sections;
  /// Of a pairing that moves channels, the keys have the order that it writes.
  Pairing pairing = Pairing::half_split;
  std::int64_t rotary_offset = 0;
  Layout layout = Layout::bshd;
  std::optional<Layout> cache_layout{};
  DynamicScaling scaling{};
  /// The keys that rotate were written with `Hadamard::after`, which is undone and done again.
  bool hadamard = false;
  bool dependent_launch = true;
};

}  // namespace ropejit
