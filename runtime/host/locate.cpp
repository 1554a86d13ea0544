#include "runtime/host/locate.hpp"

#include <algorithm>

#include "runtime/host/scalar.hpp"

namespace ropejit {
namespace {

/// The index in the whole sequence of one of the `length` tokens that this rank holds.
std::int64_t unshard(const Shard& shard, std::int64_t token, std::int64_t length) {
  if (shard.context_size == 1) return token;
  const std::int64_t chunk = length / 2;
  if (token < chunk) return shard.context_rank * chunk + token;
  return (2 * shard.context_size - 1 - shard.context_rank) * chunk + token - chunk;
}

struct InSequence {
  std::int64_t sequence, token, length;
};

std::optional<InSequence> find_sequence(const Placement& placement, std::int64_t token) {
  const IndexView& bounds = placement.indices;
  const auto start = [&](std::int64_t sequence) {
    const std::int64_t global = load_integer(bounds.at(0, 0, sequence), bounds.dtype);
    return std::clamp<std::int64_t>(global, 0, kMaxTokens) / placement.shard.context_size;
  };
  // The first entry beyond the token. Addresses count the entries, as Clang 14 has no iota_view.
  const char* const zero = std::min(bounds.data, bounds.at(0, 0, bounds.items - 1));
  const auto has_begun = [&](const char& nth) { return start(&nth - zero) <= token; };
  const std::int64_t after = std::partition_point(zero, zero + bounds.items, has_begun) - zero;
  if (after == 0 || after == bounds.items) return std::nullopt;
  return InSequence{after - 1, token - start(after - 1), start(after) - start(after - 1)};
}

std::optional<Coordinates> grid_coordinates(const Problem& problem, std::int64_t sample,
                                            std::int64_t count) {
  const auto sizes = grid_sizes(problem, sample);
  Coordinates coordinates{};
  for (int a = problem.operation.axes - 1; a >= 0; --a) {
    if (sizes[a] <= 0) return std::nullopt;
    coordinates[a] = static_cast<double>(count % sizes[a]);
    count /= sizes[a];
  }
  return count == 0 ? std::optional(coordinates) : std::nullopt;
}

}  // namespace

std::array<std::int64_t, kMaxAxes> grid_sizes(const Problem& problem, std::int64_t sample) {
  const IndexView& given = problem.placement.indices;
  auto sizes = problem.placement.sizes;
  for (int a = 0; a < problem.operation.axes && given.data != nullptr; ++a) {
    sizes[a] = load_integer(given.at(a, sample, 0), given.dtype);
  }
  return sizes;
}

std::optional<Coordinates> locate(const Problem& problem, std::int64_t sample, std::int64_t token) {
  const Placement& placement = problem.placement;
  std::optional<InSequence> place({sample, token + placement.shard.token_offset, problem.tokens});
  if (placement.kind == PositionKind::packed) place = find_sequence(placement, place->token);
  if (!place) return std::nullopt;
  const std::int64_t global = unshard(placement.shard, place->token, place->length);
  if (global < placement.range.begin || global >= placement.range.end) return std::nullopt;
  const std::int64_t count = global - placement.range.begin;

  std::optional<Coordinates> coordinates = Coordinates{static_cast<double>(count)};
  if (placement.kind == PositionKind::grid) coordinates = grid_coordinates(problem, sample, count);
  if (!coordinates) return std::nullopt;
  for (int a = 0; a < problem.operation.axes; ++a) {
    double& coordinate = (*coordinates)[a];
    if (placement.kind == PositionKind::ids) {
      const IndexView& ids = placement.indices;  // A shift may have the origin alone.
      coordinate = ids.data == nullptr ? 0.0 : load_real(ids.at(a, sample, count), ids.dtype);
    }
    coordinate = coordinate * placement.step[a] +
                 (static_cast<double>(placement.origin[a]) + placement.shift[a]);
  }
  if (const IndexView& offsets = placement.offsets; offsets.data != nullptr) {
    (*coordinates)[0] += load_real(offsets.at(0, place->sequence, 0), offsets.dtype);
  }
  return coordinates;
}

bool table_covers(const Problem& problem, const Coordinates& coordinates) {
  if (!has_rows(problem.table.kind)) return true;
  const Operation& operation = problem.operation;
  for (int a = 0; a < operation.axes; ++a) {
    if (operation.axes > 1 && operation.split[a] == 0) continue;
    if (coordinates[a] < 0 || coordinates[a] >= static_cast<double>(problem.table.rows)) {
      return false;
    }
  }
  return true;
}

std::int64_t sequence_of(const PageTable& pages, std::int64_t sample, std::int64_t token) {
  const IndexView& given = pages.sequences;
  return given.data == nullptr ? sample : load_integer(given.at(0, sample, token), given.dtype);
}

std::int64_t slot_of(const IndexView& slots, std::int64_t sample, std::int64_t token) {
  return load_integer(slots.at(0, sample, token), slots.dtype);
}

PageList pages_of(const PageTable& pages, std::int64_t sequence) {
  const IndexView& bounds = pages.bounds;
  if (bounds.data == nullptr) return {0, pages.table.items};
  return {load_integer(bounds.at(0, 0, sequence), bounds.dtype),
          load_integer(bounds.at(0, 0, sequence + 1), bounds.dtype)};
}

std::int64_t page_of(const PageTable& pages, std::int64_t sequence, std::int64_t nth) {
  const std::int64_t entry = pages_of(pages, sequence).first + nth;
  return load_integer(pages.table.at(0, sequence, entry), pages.table.dtype);
}

std::int64_t cache_row(const Problem& problem, const IndexView& slots, const Cached& cache,
                       std::int64_t sample, std::int64_t token) {
  const std::int64_t slot = slot_of(slots, sample, token);
  if (!problem.operation.page_table || slot < 0) return slot;
  const std::int64_t sequence = sequence_of(problem.pages, sample, token);
  const std::int64_t rows = cache.page_rows;
  const std::int64_t page = sequence < 0 ? -1 : page_of(problem.pages, sequence, slot / rows);
  return page < 0 ? -1 : page * rows + slot % rows;
}

TokenRange rotated_span(const Problem& problem) {
  const Shard& shard = problem.placement.shard;
  const TokenRange& range = problem.placement.range;
  const std::int64_t half = problem.tokens / 2;
  TokenRange span{kMaxTokens, 0};
  for (const auto [first, length] :
       {std::array{std::int64_t{0}, half}, {half, problem.tokens - half}}) {
    const std::int64_t start = unshard(shard, first, problem.tokens) + shard.token_offset;
    const std::int64_t begin = std::max(start, range.begin) - range.begin;
    const std::int64_t end = std::min(start + length, range.end) - range.begin;
    if (begin < end) span = {std::min(span.begin, begin), std::max(span.end, end)};
  }
  return {std::min(span.begin, span.end), span.end};
}

}  // namespace ropejit
