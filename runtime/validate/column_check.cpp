#include "runtime/validate/column_check.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <mutex>

#include "base/dtype.hpp"
#include "base/fail.hpp"
#include "runtime/host/scalar.hpp"
#include "runtime/validate/host_copies.hpp"

namespace ropejit {
namespace {

constexpr std::int64_t kMostRows = 64;
/// A prime above any count of rows. Its multiples visit them in no order that a grid could follow.
constexpr std::int64_t kScatter = 2654435761;

// A table that shows nothing is looked at in the first calls, and then at each power of two, since
// every layer of a first step brings position 0.
constexpr int kCallsInARow = 8;
constexpr int kSettled = 4096;

/// What holds for all rows so far.
struct Pattern {
  bool flat = true;  ///< All columns are the same, as at position 0.
  bool halves = true, neighbours = true;

  void add(const char* row, std::int64_t stride, std::int64_t columns, DType dtype) {
    const auto all_equal = [&](std::int64_t count, std::int64_t step, std::int64_t gap) {
      for (std::int64_t i = 0; i < count; ++i) {
        const char* const first = row + i * step * stride;
        if (std::islessgreater(load_real(first, dtype), load_real(first + gap * stride, dtype)))
          return false;
      }
      return true;
    };
    flat = flat && all_equal(columns - 1, 1, 1);
    halves = halves && all_equal(columns / 2, 1, columns / 2);
    neighbours = neighbours && all_equal(columns / 2, 2, 1);
  }

  [[nodiscard]] bool repeats() const { return halves || neighbours; }
};

/// False where the table shows nothing. `copies` is null for one on the host.
bool confirm_columns(const Table& table, HostCopies* copies) {
  const std::int64_t columns = table.pairs * (table.per_channel ? 2 : 1);
  const std::int64_t count = table.batch * table.rows;
  Pattern pattern;
  for (std::int64_t i = 1; i <= std::min(count, kMostRows); ++i) {
    const std::int64_t nth = i * kScatter % count;
    for (const TablePlane* plane : {&table.second, &table.first}) {
      if (plane->data == nullptr) continue;
      const char* row = plane->data + nth / table.rows * plane->batch_stride +
                        nth % table.rows * plane->row_stride;
      if (copies != nullptr)
        row = copies->fetch(row, size_of(table.dtype), {plane->column_stride * (columns - 1)});
      pattern.add(row, plane->column_stride, columns, table.dtype);
    }
    if (!pattern.repeats() || (table.per_channel && !pattern.flat)) break;
  }
  if (pattern.flat || pattern.repeats() == table.per_channel) return !pattern.flat;
  if (table.per_channel) {
    refuse(
        "the {1} columns of {0} are read as one for each rotated channel, but they do not repeat; "
        "for a table with a column per pair, repeat its values or pass rotary_dim={2} to a "
        "function that takes it",
        table.name, columns, 2 * columns);
  }
  refuse(
      "the {1} columns of {0} may be pairs, but they repeat like a value per channel; pass "
      "rotary_dim={1} for channels, or rotary_dim={2} for pairs",
      table.name, columns, 2 * columns);
}

std::uint64_t kind_of(const Problem& problem) {
  const Table& table = problem.table;
  const Channels& channels = problem.tasks[0].spec.channels;
  const auto pack = [](auto... fields) {
    std::uint64_t all = 0;
    ((all = all << 10 ^ static_cast<std::uint64_t>(fields)), ...);
    return all;
  };
  return pack(table.kind, table.dtype, table.per_channel, table.pairs, channels.pairing,
              channels.head_dim - 1);
}

}  // namespace

void check_columns_on_host(const Problem& problem) {
  if (problem.table.check_columns) confirm_columns(problem.table, nullptr);
}

void ColumnCheck::on_gpu(const Driver& driver, const Problem& problem, CUstream stream) {
  if (!problem.table.check_columns) return;
  const std::uint64_t kind = kind_of(problem);
  int call = 1;
  {
    const std::shared_lock lock(mutex_);
    if (const auto found = calls_.find(kind); found != calls_.end()) call += found->second;
  }
  if (call > kSettled || driver.may_be_capturing(stream)) return;
  if (call <= kCallsInARow || std::has_single_bit(static_cast<unsigned>(call))) {
    HostCopies copies(driver, stream);
    if (confirm_columns(problem.table, &copies)) call = kSettled;
  }
  const std::unique_lock lock(mutex_);
  calls_[kind] = std::max(calls_[kind], call);
}

}  // namespace ropejit
