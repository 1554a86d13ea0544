#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <variant>

#include "ropejit/tensor.hpp"

// How a token finds its coordinates: `Shard` turns its index into one in the whole sequence,
// `TokenRange` decides whether it rotates and counts from the range's start, and `Positions` maps
// that count to coordinates.
//
// Index tensors are int32 or int64 and lie on the tensors' device. An index that misses is an
// `Error` where the host can see it, and else a device-side assertion (see `Options::check`). Under
// a table, an id or a tensor of offsets that puts a token at -1 marks it as padding.

namespace ropejit {

inline constexpr std::size_t kMaxAxes = 4;
using PerAxis = SmallList<std::int64_t, kMaxAxes>;

/// Token t of sample b is at t + offset + offsets[b].
struct Linear {
  std::int64_t offset = 0;
  /// Optional: [batch], or one element for all. Unlike `offset`, a CUDA graph does not freeze it.
  Tensor offsets{};
};

/// Sequences laid end to end in a batch of one; each counts from its own start.
struct Packed {
  /// [sequences + 1], ascending from 0. Tokens after the last sequence pass through.
  Tensor cu_seqlens{};
  std::int64_t offset = 0;
  /// Optional: [sequences], or one element for all.
  Tensor offsets{};
};

/// Tokens fill a grid, last axis fastest. Tokens beyond it pass through.
struct Grid {
  /// The grid of every sample. Give either this or `sample_sizes`.
  PerAxis sizes{};
  /// Added to each coordinate; origin[0] is a video's start frame. Empty means zeros.
  PerAxis origin{};
  /// [batch or 1, axes], on the tensors' device or on the host. The host's are read during the
  /// call.
  Tensor sample_sizes{};
  /// Optional, added to origin[0]: [batch], or one element for all.
  Tensor start_frames{};
  /// Only with `frequencies`: cell i of an axis lies at origin + shift + i * step. Empty means
  /// shifts of 0, or steps of 1.
  SmallList<double, kMaxAxes> shift{};
  SmallList<double, kMaxAxes> step{};
};

/// Explicit coordinates: [tokens] or [batch or 1, tokens]; with a split of several axes,
/// [axes, tokens] or [axes, batch or 1, tokens]. With `frequencies` they may be fp32 or fp64.
struct Ids {
  Tensor ids{};
};

using Positions = std::variant<Linear, Packed, Grid, Ids>;

/// The part of each sequence that this call holds.
struct Shard {
  /// Sequence parallelism: the index of the first token in the whole sequence.
  std::int64_t token_offset = 0;
  /// Context parallelism: of 2 * context_size equal chunks of each sequence, the call holds chunk
  /// context_rank and chunk 2 * context_size - 1 - context_rank. `cu_seqlens` stays global.
  std::int64_t context_size = 1;
  std::int64_t context_rank = 0;
  /// The sequence may go on after the call's tokens, so a grid or `cu_seqlens` may have more. A
  /// `token_offset` other than 0 implies it, and so does any of an `Operand`.
  bool partial = false;
};

/// Only tokens in [begin, end) of each sequence rotate, and token `begin` is the first position.
struct TokenRange {
  std::int64_t begin = 0;
  std::int64_t end = std::numeric_limits<std::int64_t>::max();
};

}  // namespace ropejit
