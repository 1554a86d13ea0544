#include "runtime/validate/index_check.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/dtype.hpp"
#include "base/fail.hpp"
#include "generator/words.hpp"
#include "runtime/host/locate.hpp"
#include "runtime/host/scalar.hpp"
#include "runtime/validate/host_copies.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {
namespace {

/// By `PositionKind`.
constexpr auto kPositionArguments = spelled("offset", "cu_seqlens", "grid", "positions");

void check_cu_seqlens(const Problem& problem) {
  const IndexView& bounds = problem.placement.indices;
  const std::int64_t chunks = 2 * problem.placement.shard.context_size;
  std::int64_t least = 0;
  for (std::int64_t entry = 0; entry < bounds.items; ++entry) {
    const std::int64_t bound = load_integer(bounds.at(0, 0, entry), bounds.dtype);
    const std::int64_t most = entry == 0 ? 0 : std::min(most_tokens(problem), kMaxTokens);
    if (bound < least || bound > most) {
      refuse(
          "cu_seqlens: entry {} is {}, but must be {} to {}; it ascends from 0 to at most the "
          "tokens, unless a token_offset makes them a shard",
          entry, bound, least, most);
    }
    if (chunks != 2 && bound % chunks != 0) {
      refuse("cu_seqlens: entry {} is {}, but context parallelism needs a multiple of {}", entry,
             bound, chunks);
    }
    least = bound;
  }
}

void check_position(const Problem& problem, std::int64_t sample, std::int64_t token) {
  const std::optional<Coordinates> at = locate(problem, sample, token);
  const Operation& operation = problem.operation;
  const PositionKind kind = problem.placement.kind;
  for (int a = 0; at && a < operation.axes; ++a) {
    const double position = (*at)[a];
    const bool unused = operation.axes > 1 && operation.split[a] == 0;
    if (unused || (position == -1 && kind != PositionKind::grid)) continue;
    if (position >= 0 && position < static_cast<double>(problem.table.rows)) continue;
    refuse(
        "{}: token {} of sample {} is at position {:.0f}, but the table has {} rows; pass a table "
        "that has the row, or frequencies",
        kPositionArguments[static_cast<int>(kind)], token, sample, position, problem.table.rows);
  }
}

/// An argument that chooses rows of a cache.
struct Slots {
  const char* name;
  const IndexView& index;
  const Cached& cache;
};

void check_page(const Problem& problem, const Slots& slots, std::int64_t sample, std::int64_t token,
                std::int64_t slot, std::int64_t sequence) {
  const PageTable& pages = problem.pages;
  const Cached& cached = slots.cache;
  if (sequence >= pages.count) {
    refuse(
        "sequence_ids: token {} of sample {} is in sequence {}, but the page table has {} "
        "sequences",
        token, sample, sequence, pages.count);
  }
  const auto [first, end] = pages_of(pages, sequence);
  if (first < 0 || end < first || end > pages.table.items) {
    refuse("page_bounds: sequence {} has the entries {} to {}, but the page table has {} entries",
           sequence, first, end, pages.table.items);
  }
  const std::int64_t rows = std::min((end - first) * cached.page_rows, kMaxTokens + 1);
  if (slot >= rows) {
    refuse("{}: token {} of sample {} has slot {}, but the pages of its sequence have {} rows",
           slots.name, token, sample, slot, rows);
  }
  if (const std::int64_t page = page_of(pages, sequence, slot / cached.page_rows);
      page >= cached.pages) {
    refuse("page_table: entry {} of sequence {} is page {}, but the cache has {} pages",
           slot / cached.page_rows, sequence, page, cached.pages);
  }
}

/// False for padding, whose other indices may be anything.
bool check_slot(const Problem& problem, const Slots& slots, std::int64_t sample,
                std::int64_t token) {
  const std::int64_t slot = slot_of(slots.index, sample, token);
  const std::int64_t sequence = sequence_of(problem.pages, sample, token);
  if (slot < 0 || sequence < 0) return false;
  const std::int64_t rows = slots.cache.pages * slots.cache.page_rows;
  if (problem.operation.page_table) {
    check_page(problem, slots, sample, token, slot, sequence);
  } else if (slot >= rows) {
    refuse("{}: token {} of sample {} has slot {}, but the cache has {} rows", slots.name, token,
           sample, slot, rows);
  }
  return true;
}

/// The rows that one token of a shift writes and reads.
struct Move {
  std::int64_t target, source, sample, token;
};

bool have_one_result(const Problem& problem, const Move& a, const Move& b) {
  const IndexView& by = problem.placement.indices;
  for (int axis = 0; by.data != nullptr && axis < problem.operation.axes; ++axis) {
    if (std::memcmp(by.at(axis, a.sample, a.token), by.at(axis, b.sample, b.token),
                    size_of(by.dtype)) != 0)
      return false;
  }
  return a.source == b.source;
}

void check_moves(const Problem& problem) {
  const Slots read{"slots", problem.sources, problem.source_cache};
  const Slots written{"out_slots", problem.slots, problem.cached};
  std::vector<Move> moves;
  for (std::int64_t nth = 0; nth < problem.batch * problem.tokens; ++nth) {
    const std::int64_t sample = nth / problem.tokens;
    const std::int64_t token = nth % problem.tokens;
    const auto row_of = [&](const Slots& slots) {
      const bool has_row = check_slot(problem, slots, sample, token);
      return has_row ? cache_row(problem, slots.index, slots.cache, sample, token) : -1;
    };
    const std::int64_t source = read.index.data == nullptr ? nth : row_of(read);
    const std::int64_t target = source < 0 || written.index.data == nullptr ? -1 : row_of(written);
    if (target >= 0) moves.push_back({target, source, sample, token});
  }
  std::ranges::sort(moves, {}, &Move::target);
  for (std::size_t i = 1; i < moves.size(); ++i) {
    const std::int64_t row = moves[i].target;
    if (row != moves[i - 1].target) continue;
    if (std::ranges::any_of(problem.tasks, &Task::in_place)) {
      refuse(
          "slots: row {} of the cache is listed twice, which would shift it twice; list it once, "
          "or pass the slots as out_slots too",
          row);
    }
    if (!have_one_result(problem, moves[i - 1], moves[i]))
      refuse(
          "out_slots: row {} of the cache would take two results, from different rows or distances",
          row);
  }
}

}  // namespace

void check_indices_on_host(const Problem& problem) {
  if (!problem.unseen_indices || problem.batch * problem.tokens == 0) return;
  if (problem.operation.shift) return check_moves(problem);
  const Slots slots{"slots", problem.slots, problem.cached};
  if (problem.placement.kind == PositionKind::packed) check_cu_seqlens(problem);
  for (std::int64_t sample = 0; sample < problem.batch; ++sample) {
    for (std::int64_t token = 0; token < problem.tokens; ++token) {
      const std::int64_t own = token - problem.cached.first_token;
      const bool has_slot = problem.operation.slots && own >= 0 && own < problem.slots.items;
      if (has_slot && !check_slot(problem, slots, sample, own)) continue;
      if (has_rows(problem.table.kind)) check_position(problem, sample, token);
    }
  }
}

void check_indices_on_gpu(const Driver& driver, const Problem& problem, CUstream stream) {
  if (driver.may_be_capturing(stream)) return;
  HostCopies copies(driver, stream);
  const auto fetch = [&](IndexView& index) {
    if (index.data == nullptr || index.samples * index.items == 0) return;
    index.data = copies.fetch(
        index.data, size_of(index.dtype),
        {index.axis_stride * (index.axes - 1), index.sample_stride * (index.samples - 1),
         index.item_stride * (index.items - 1)});
  };
  Problem copy = problem;
  Placement& placement = copy.placement;
  for (IndexView* index : {&placement.offsets, &copy.slots, &copy.sources, &copy.pages.table,
                           &copy.pages.bounds, &copy.pages.sequences})
    fetch(*index);
  if (!placement.indices_on_host) fetch(placement.indices);
  placement.indices_on_host = true;
  check_visible_positions(copy);
  check_indices_on_host(copy);
}

}  // namespace ropejit
