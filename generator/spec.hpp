#pragma once

#include <array>
#include <cstdint>

#include "ropejit/call.hpp"

namespace ropejit {

enum class PositionKind : std::uint8_t { linear, packed, grid, ids };

/// `complex` is cos and sin side by side, in the table's real dtype.
enum class TableKind : std::uint8_t { cos_sin, complex, angles, matrices, frequencies };

/// How output heads follow from input heads.
enum class HeadMap : std::uint8_t { same, repeat, sum };

/// Each asks for what those before it do, and more: to evict the table last from the L2 cache, to
/// evict the inputs first, to evict the outputs first.
enum class CacheHints : std::uint8_t { none, keep_table, stream_loads, stream_both };

struct TensorTypes {
  DType input = DType::bf16;
  DType output = DType::bf16;
  DType weight = DType::fp32;  ///< Stays at its default without a norm.

  bool operator==(const TensorTypes&) const = default;
};

/// What a kernel computes and how it may touch memory: all that a call decides.
struct Operation {
  std::uint16_t head_dim = 128;
  std::uint16_t rotary_dim = 128;
  std::uint16_t rotary_offset = 0;
  std::array<std::uint16_t, kMaxAxes> split{};  ///< Pairs per axis; zeros with one axis.
  std::uint8_t axes = 1;
  AxisOrder axis_order = AxisOrder::sections;
  Pairing pairing = Pairing::half_split;
  bool conjugate = false;
  /// By operand. Unused places repeat the last used one, so q alone and q with k share a kernel.
  std::array<TensorTypes, kMaxTensors> types{};
  PositionKind positions = PositionKind::linear;
  TableKind table = TableKind::cos_sin;
  DType table_dtype = DType::fp32;
  bool per_channel = false;    ///< The table has a column per channel, not per pair.
  bool per_head = false;       ///< The table differs between heads.
  bool strided_table = false;  ///< The table is read one element at a time.
  HeadMap head_map = HeadMap::same;
  bool grouped = false;  ///< Some view reaches its heads through two strides.
  bool slots = false;
  NormScope norm = NormScope::none;
  bool norm_backward = false;
  std::uint8_t width = 8;  ///< Channels per access. At 1 the channel stride is free.

  bool operator==(const Operation&) const = default;
};

/// Compiled-in choices that change speed and never a result.
struct Knobs {
  std::uint8_t heads_per_thread = 1;
  CacheHints hints = CacheHints::none;

  bool operator==(const Knobs&) const = default;
};

inline constexpr int kMaxHeadsPerThread = 8;
/// Every kernel is compiled for blocks of up to this many threads.
inline constexpr int kMaxBlockSize = 512;

/// The floats that the backward of a norm may sum in the 48 KiB of shared memory that every
/// architecture gives.
inline constexpr std::int64_t kMostSharedSums = 12000;

/// Everything that the source of one kernel depends on.
struct Spec {
  Operation operation{};
  Knobs knobs{};

  bool operator==(const Spec&) const = default;
};

/// Throws `Error` unless the spec is one that the planner could ask for.
void validate(const Spec& spec);

/// The widest `Operation::width` that channels and dtypes allow, given aligned memory.
int widest_access(const Operation& operation);

/// The number of leading entries of `types` that the rest only repeats.
int distinct_types(const Operation& operation);

/// How the channels of a head are dealt to threads. The kernel and the planner both follow it.
struct Lanes {
  int parts;    ///< Accesses of `width` channels that a lane makes in a head: 1 or 2.
  int pairs;    ///< Pairs that a rotating lane holds.
  int run;      ///< Neighbouring pairs of a lane that are sure to share an axis.
  int rotary;   ///< Lanes that rotate; they come first.
  int total;    ///< With those that only copy.
  int threads;  ///< Threads per head: `total`, or under a norm a power of two within a warp.
};
Lanes lanes_of(const Operation& operation);

/// Whether a kernel can serve tensors of up to `heads` heads. Under a norm across heads, a token
/// must fit in one block, except for the slow kernel with one head per thread.
bool can_serve(const Spec& spec, std::int64_t heads);

/// Elements of a dense table that a lane reads at once.
int table_run(const Operation& operation, const Lanes& lanes);

}  // namespace ropejit
