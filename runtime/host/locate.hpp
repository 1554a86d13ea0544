#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>

#include "runtime/problem.hpp"

// Positions on the host. Index tensors that these functions read must be in host memory.

namespace ropejit {

/// Exact for every integer that can be a table's row, and for fractional ids.
using Coordinates = std::array<double, kMaxAxes>;

/// Nothing for a token that passes through by design: padding, or outside the token range.
std::optional<Coordinates> locate(const Problem& problem, std::int64_t sample, std::int64_t token);

/// Whether the table has a row for each coordinate that some pair uses.
bool table_covers(const Problem& problem, const Coordinates& coordinates);

/// The smallest range that holds every rotating token of an unpacked call, counted from the start
/// of the token range.
TokenRange rotated_span(const Problem& problem);

/// The sequence whose pages take a token.
std::int64_t sequence_of(const PageTable& pages, std::int64_t sample, std::int64_t token);

std::int64_t slot_of(const IndexView& slots, std::int64_t sample, std::int64_t token);

/// A sequence's entries of the page table.
struct PageList {
  std::int64_t first, end;
};

PageList pages_of(const PageTable& pages, std::int64_t sequence);

/// These two need indices that have been checked. Both are negative for padding.
std::int64_t page_of(const PageTable& pages, std::int64_t sequence, std::int64_t nth);
std::int64_t cache_row(const Problem& problem, const IndexView& slots, const Cached& cache,
                       std::int64_t sample, std::int64_t token);

/// The most tokens that a grid, or all packed sequences, may have.
inline std::int64_t most_tokens(const Problem& problem) {
  const Placement& placement = problem.placement;
  if (placement.shard.partial) return std::numeric_limits<std::int64_t>::max();
  const std::int64_t skipped = placement.kind == PositionKind::grid ? placement.range.begin : 0;
  return std::max<std::int64_t>(problem.tokens * placement.shard.context_size - skipped, 0);
}

inline bool grid_is_visible(const Placement& placement) {
  return placement.indices.data == nullptr || placement.indices_on_host;
}

std::array<std::int64_t, kMaxAxes> grid_sizes(const Problem& problem, std::int64_t sample);

}  // namespace ropejit
