#include "runtime/plan/plan.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "base/dtype.hpp"
#include "generator/words.hpp"

namespace ropejit {
namespace {

constexpr int kVectorBytes = 16;

/// The largest power of two, up to a vector, that divides the address and every stride.
template <class... Strides>
int alignment(const char* data, Strides... strides) {
  const std::uint64_t bits =
      (reinterpret_cast<std::uintptr_t>(data) | ... | static_cast<std::uint64_t>(strides));
  return 1 << std::countr_zero(bits | kVectorBytes);
}

int elements_within(int aligned_bytes, DType dtype) {
  // Wider accesses than a vector are made as several vectors.
  if (aligned_bytes == kVectorBytes) return kVectorBytes;
  return aligned_bytes >> std::countr_zero<unsigned>(size_of(dtype));
}

int width_allowed(const View& view) {
  if (view.heads == 0) return kVectorBytes;
  if (view.channel_stride != size_of(view.dtype)) return 1;
  return elements_within(alignment(view.data, view.batch_stride, view.token_stride,
                                   view.head_stride, view.group_stride),
                         view.dtype);
}

int vector_width_allowed(const Task& task, int vector) {
  const std::optional<DType> dtype = task.spec.vectors[vector];
  return dtype ? elements_within(alignment(task.vectors[vector]), *dtype) : kVectorBytes;
}

bool is_dense(const TablePlane& plane, std::int64_t column_bytes, int access_bytes) {
  return plane.column_stride == column_bytes &&
         alignment(plane.data, plane.batch_stride, plane.row_stride, plane.head_stride) >=
             std::min(access_bytes, kVectorBytes);
}

/// Also true of the real and imaginary views of a complex tensor, given as cos and sin.
bool sine_follows_cosine(const Table& table) {
  const TablePlane& cos = table.first;
  const TablePlane& sin = table.second;
  return table.kind == TableKind::cos_sin && !table.per_channel &&
         sin.data - cos.data == size_of(table.dtype) && sin.batch_stride == cos.batch_stride &&
         sin.row_stride == cos.row_stride && sin.head_stride == cos.head_stride &&
         sin.column_stride == cos.column_stride;
}

/// Elements of a dense table that a lane reads at once.
int table_run(const Operation& operation, int run) {
  if (operation.table == TableKind::matrices) return 4 * run;
  const bool partners_adjacent =
      operation.per_channel && operation.widest_window().pairing == Pairing::interleaved;
  return operation.table == TableKind::complex || partners_adjacent ? 2 * run : run;
}

void choose_table(const Table& table, Operation& operation) {
  if (table.kind == TableKind::none) {
    operation.table = table.kind;
    return;
  }
  const std::int64_t bytes = size_of(table.dtype);
  const int run = run_of(operation, operation.widest_window(), operation.width);
  const auto dense = [&](const TablePlane& plane, int per_column) {
    return is_dense(plane, per_column * bytes, table_run(operation, run) * static_cast<int>(bytes));
  };
  operation.table_dtype = table.dtype;
  operation.per_channel = table.per_channel;
  operation.per_head = table.heads > 1;
  operation.table = TableKind::complex;
  if (sine_follows_cosine(table) && dense(table.first, 2)) return;
  operation.table = table.kind;
  if (table.kind == TableKind::matrices) {
    operation.strided_table = !dense(table.first, 4) || table.matrix_row_stride != 2 * bytes ||
                              table.matrix_column_stride != bytes;
  } else {
    operation.strided_table =
        !dense(table.first, 1) || (table.kind == TableKind::cos_sin && !dense(table.second, 1));
  }
}

MemoryOrder memory_order(const View& view) {
  const std::int64_t token = std::abs(view.token_stride);
  if (token != 0 && std::abs(view.head_stride) > token) return MemoryOrder::bhsd;
  const bool batch_inner = view.batch_stride != 0 && std::abs(view.batch_stride) < token;
  return batch_inner ? MemoryOrder::sbhd : MemoryOrder::bshd;
}

bool is_plain(const Problem& problem) {
  const Placement& placement = problem.placement;
  const auto has_all_tokens = [&](const Task& task) { return task.input.tokens == problem.tokens; };
  return placement.shard.context_size == 1 && placement.range.begin == 0 &&
         placement.range.end >= kMaxTokens && std::ranges::all_of(problem.tasks, has_all_tokens);
}

std::uint8_t floor_log2(std::int64_t value) {
  return static_cast<std::uint8_t>(std::bit_width(static_cast<std::uint64_t>(value) | 1U) - 1);
}

}  // namespace

std::string Regime::layout_class() const {
  constexpr std::array<const char*, 3> kOrders{"bshd", "sbhd", "bhsd"};
  return fmt::format("{}{}-{}_heads", kOrders[static_cast<int>(order)], in_place ? "-in_place" : "",
                     1 << heads_log2);
}

Plan make_plan(const Problem& problem) {
  Plan plan{problem.operation, {.order = memory_order(problem.tasks[0].input), .in_place = true}};
  Operation& operation = plan.operation;
  operation.positions = problem.placement.kind;
  operation.many_tensors = problem.tasks.size() > kernel::kUsualPlaces && !operation.shift;
  for (std::size_t i = 0; i < kMaxTensors; ++i) {
    operation.tensors[i] = problem.tasks[std::min(i, problem.tasks.size() - 1)].spec;
  }
  int width = widest_access(operation);
  std::int64_t heads = 1;
  for (const Task& task : problem.tasks) {
    width = std::min(width, width_allowed(task.input));
    if (!task.in_place) width = std::min(width, width_allowed(task.output));
    width = std::min(width, width_allowed(task.saved));
    for (int v = 0; v < kernel::kVectors; ++v)
      width = std::min(width, vector_width_allowed(task, v));
    operation.grouped |=
        (task.input.group_size | task.output.group_size | task.saved.group_size) != 0;
    plan.regime.in_place &= task.in_place;
    heads = std::max(heads, working_heads(task));
  }
  operation.width = static_cast<std::uint8_t>(width);
  choose_table(problem.table, operation);
  plan.regime.heads_log2 = floor_log2(
      schedule_of(operation).whole_tokens ? 2 * heads - 1 : std::min<std::int64_t>(heads, 8));
  plan.regime.plain = is_plain(problem);
  plan.regime.size_log2 = floor_log2(moved_bytes(problem));
  return plan;
}

std::int64_t moved_bytes(const Problem& problem) {
  std::int64_t total = 0;
  for (const Task& task : problem.tasks) {
    if (working_heads(task) == 0) continue;
    const auto bytes = [](const View& view) { return view.heads * size_of(view.dtype); };
    total += (bytes(task.input) + bytes(task.output) + bytes(task.saved)) * task.head_dim() *
             task.rows();
    const bool reads_twice = task.found.heads != 0 && problem.scaling.span == ScaleSpan::sequence;
    if (task.write_back || reads_twice) total += bytes(task.input) * task.head_dim() * task.rows();
    if (!reads_twice)
      total +=
          (bytes(task.found) + bytes(task.input_scales)) * task.spec.scale_blocks * task.rows();
  }
  return total;
}

bool has_work(const Problem& problem) {
  return std::any_of(problem.tasks.begin(), problem.tasks.end(), [&](const Task& task) {
    // Totals, and scales over sequences, are written even where there is no token.
    return (task.rows() != 0 && working_heads(task) != 0) || task.totals.length != 0 ||
           (problem.scaling.span == ScaleSpan::sequence &&
            task.found.batch * task.found.heads != 0);
  });
}

std::string narrow_reason(const Problem& problem, const Operation& operation) {
  const int widest = widest_access(operation);
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    const Task& task = problem.tasks[i];
    for (const auto& [view, name] : {std::pair{&task.input, "input"},
                                     {&task.output, "output"},
                                     {&task.saved, "saved input"}}) {
      if (width_allowed(*view) >= widest) continue;
      return fmt::format("the {} of tensor {} has {}", name, i,
                         view->channel_stride != size_of(view->dtype)
                             ? "a channel stride other than 1"
                             : "an address or a stride that is no multiple of 16 bytes");
    }
    for (const VectorWord& vector : kVectorWords) {
      if (vector_width_allowed(task, vector.place) >= widest) continue;
      return fmt::format("the {} of tensor {} is not aligned to 16 bytes",
                         kWords[vector.row].keyword, i);
    }
  }
  Operation roomy = operation;
  roomy.share({kMaxHeadDim, kMaxHeadDim});
  if (widest < widest_access(roomy)) {
    const Channels& channels = operation.widest_window();
    return fmt::format("head_dim {}, rotary_dim {} and rotary_offset {} fall on no wider boundary",
                       channels.head_dim, channels.rotary_dim, channels.rotary_offset);
  }
  return operation.strided_table ? "the table is strided or misaligned, so it is read by element"
                                 : "";
}

}  // namespace ropejit
