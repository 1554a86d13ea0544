#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "generator/schedule.hpp"
#include "ropejit/call.hpp"

// A validated call in one normal form, which the planner and the host reference both read.
// Strides are in bytes, and a dimension of size 1 has stride 0.

namespace ropejit {

/// Tokens of a batch, tokens of a whole sequence and rows of a cache are counted in 31 bits.
inline constexpr std::int64_t kMaxTokens = std::numeric_limits<std::int32_t>::max();
inline constexpr std::int64_t kMaxHeadsUnderOneNorm = 512;

struct View {
  char* data = nullptr;
  DType dtype = DType::fp32;
  std::int64_t batch = 0, tokens = 0, heads = 0;
  std::int64_t batch_stride = 0, token_stride = 0, head_stride = 0, channel_stride = 0;
  /// Where not 0, head h is member h % group_size of group h / group_size.
  std::int64_t group_size = 0, group_stride = 0;

  [[nodiscard]] char* head(std::int64_t sample, std::int64_t token, std::int64_t h) const {
    char* row = data + sample * batch_stride + token * token_stride;
    if (group_size == 0) return row + h * head_stride;
    return row + h / group_size * group_stride + h % group_size * head_stride;
  }
};

/// Sums over all tokens that a task writes besides its output: the gradients of its vectors.
struct Totals {
  std::array<char*, kernel::kVectors> data{};  ///< Null for one that is not wanted.
  std::int64_t length = 0;                     ///< Of each; 0 where none is.
};

/// One operand. In a backward, `input` and `output` are gradients.
struct Task {
  TensorSpec spec;
  View input, output;
  View saved;  ///< The forward's input, in the backward of a norm.
  std::array<const char*, kernel::kVectors> vectors{};  ///< Null where not given.
  Totals totals;
  bool rotate = true, normalise = false, in_place = false, to_slots = false;
  std::int64_t first_token = 0;  ///< Among `Problem::tokens`.
  double scale = 1.0;
  const char* scale_tensor = nullptr;
  std::int64_t scale_stride = 0;  ///< Between heads.
  /// Dynamic scales, with blocks for channels. Over sequences: one token, and groups for heads.
  View found{};
  bool write_back = false;
  /// In a shift: `Problem::sources` picks the input's rows. The input then has the batch and tokens
  /// of those slots, and the strides of its cache's pages and rows.
  bool from_slots = false;
  View input_scales{};  ///< In a shift, the dynamic scales of the input.

  [[nodiscard]] std::int64_t head_dim() const { return spec.channels.head_dim; }
  [[nodiscard]] bool only_copies() const {
    return !rotate && !normalise && spec.hadamard == Hadamard::none;
  }
  /// The tokens of all samples.
  [[nodiscard]] std::int64_t rows() const { return input.batch * input.tokens; }
  /// The elements of a token that enter one sum.
  [[nodiscard]] std::int64_t reduced_length() const {
    return head_dim() * (spec.norm == NormScope::across_heads ? input.heads : 1);
  }
  /// The elements of the norm's weight.
  [[nodiscard]] std::int64_t vector_length(const Operation& operation) const {
    return operation.head_vectors ? head_dim() * input.heads : reduced_length();
  }
};

struct TablePlane {
  const char* data = nullptr;
  std::int64_t batch_stride = 0, row_stride = 0, head_stride = 0, column_stride = 0;
};

/// Complex and packed tables appear here as `cos_sin`.
struct Table {
  TableKind kind = TableKind::cos_sin;
  DType dtype = DType::fp32;
  const char* name = "";
  TablePlane first, second;
  std::int64_t batch = 1, rows = 0, heads = 1, pairs = 0;
  std::int64_t matrix_row_stride = 0, matrix_column_stride = 0;
  bool per_channel = false;
  bool check_columns = false;  ///< Only its values can show whether `per_channel` is right.
  double scale = 1.0;
};

/// Indices by (axis, sample, item). Null where not given.
struct IndexView {
  const char* data = nullptr;
  DType dtype = DType::int64;
  std::int64_t axis_stride = 0, sample_stride = 0, item_stride = 0;
  std::int64_t axes = 1, samples = 1, items = 1;

  [[nodiscard]] const char* at(std::int64_t axis, std::int64_t sample, std::int64_t item) const {
    return data + axis * axis_stride + sample * sample_stride + item * item_stride;
  }
};

struct Placement {
  PositionKind kind = PositionKind::linear;
  std::array<std::int64_t, kMaxAxes> origin{};  ///< origin[0] is also the scalar offset.
  std::array<std::int64_t, kMaxAxes> sizes{};   ///< The grid, unless `indices` holds it.
  std::array<double, kMaxAxes> shift{}, step{1.0, 1.0, 1.0, 1.0};
  IndexView indices;  ///< cu_seqlens, grid sizes or ids.
  bool indices_on_host = false;
  IndexView offsets;  ///< Added to the first coordinate, by sample or packed sequence.
  Shard shard;
  TokenRange range;
};

/// With `bounds`, the table has no sample stride.
struct PageTable {
  IndexView table, bounds, sequences;
  std::int64_t count = 0;  ///< Of sequences.
};

/// The extents that slots must stay within: those of the smallest cache.
struct Cached {
  std::int64_t pages = 0, page_rows = 0;
  std::int64_t first_token = 0;  ///< The one among `Problem::tokens` that has the first slot.
};

struct Problem {
  int device = 0;
  /// The tokens that positions are defined for. Each task has a run of them.
  std::int64_t batch = 0, tokens = 0;
  SmallList<Task, kMaxTensors> tasks;
  /// The planner fills in its tensors, table, kind of positions and accesses. The rest is final.
  Operation operation;
  Table table;
  Placement placement;
  IndexView slots;
  PageTable pages;
  Cached cached;
  /// The slots that a shift reads, if it has any, and their cache. A negative one skips its token.
  IndexView sources;
  Cached source_cache;
  /// Four bytes for each row of `cached`, through which a GPU finds rows that a shift writes twice.
  char* writers = nullptr;
  /// Some index lies in a tensor, so only reading it can show whether it is out of range.
  bool unseen_indices = false;
  bool dependent_launch = true;
  DynamicScaling scaling;
  double epsilon = 0.0, weight_offset = 0.0;  ///< Of the norm.
  char* workspace = nullptr;
};

}  // namespace ropejit
