#include "base/fail.hpp"
#include "runtime/host/locate.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {
namespace {

/// Refuses `count` coordinates from `start` on unless the table has a row for each.
void check_rows(const Table& table, const char* start_name, std::int64_t start, std::int64_t count,
                const char* unit) {
  if (!has_rows(table.kind) || count == 0) return;
  if (start < 0) {
    refuse("{} is {}, but {} has no negative rows; pass frequencies", start_name, start,
           table.name);
  }
  if (start + count > table.rows) {
    refuse("{} has {} rows, but {} {} with {} {} needs {}; pass a longer table, or frequencies",
           table.name, table.rows, start_name, start, count, unit, start + count);
  }
}

// The whole grid is checked, not this shard's part, so that all ranks fail together.
void check_grid(const Problem& problem, std::int64_t sample) {
  const Placement& placement = problem.placement;
  const Operation& operation = problem.operation;
  const auto sizes = grid_sizes(problem, sample);
  std::int64_t cells = 1;
  for (int a = 0; a < operation.axes; ++a) {
    if (sizes[a] < 0 || sizes[a] > kMaxTokens)
      refuse("grid: axis {} has the size {}, but sizes are 0 to {}", a, sizes[a], kMaxTokens);
    cells = std::min(cells, kMaxTokens + 1) * sizes[a];
  }
  if (cells > most_tokens(problem)) {
    refuse(
        "grid: sample {} has {} cells, but the tensors have {} tokens for them; a shard needs its "
        "token_offset, even if that is 0 (in C++ Shard::partial, and for Wan's drop-ins sp_rank)",
        sample, cells, most_tokens(problem));
  }
  for (int a = 0; a < operation.axes && cells != 0; ++a) {
    const bool unused = operation.axes > 1 && operation.split[a] == 0;
    if (unused || (a == 0 && placement.offsets.data != nullptr)) continue;
    const bool video = a == 0 && operation.axes == 3;
    check_rows(problem.table, video ? "start_frame" : "the grid's origin", placement.origin[a],
               sizes[a], video ? "frames" : "steps");
  }
}

}  // namespace

bool has_unseen_indices(const Problem& problem) {
  const Placement& placement = problem.placement;
  const bool picks_rows = placement.kind == PositionKind::ids || placement.offsets.data != nullptr;
  return (picks_rows && has_rows(problem.table.kind)) || problem.operation.slots ||
         placement.kind == PositionKind::packed ||
         (placement.kind == PositionKind::grid && !grid_is_visible(placement));
}

void check_visible_positions(const Problem& problem) {
  const Placement& placement = problem.placement;
  if (problem.batch * problem.tokens == 0) return;
  if (placement.kind == PositionKind::linear && placement.offsets.data == nullptr) {
    const TokenRange span = rotated_span(problem);
    check_rows(problem.table, "offset", placement.origin[0] + span.begin, span.end - span.begin,
               "tokens");
  } else if (placement.kind == PositionKind::grid && grid_is_visible(placement)) {
    for (std::int64_t sample = 0; sample < placement.indices.samples; ++sample) {
      check_grid(problem, sample);
    }
  }
}

}  // namespace ropejit
