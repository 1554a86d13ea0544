#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/dtype.hpp"
#include "generator/params.hpp"
#include "runtime/host/locate.hpp"
#include "runtime/plan/plan.hpp"

// The parameters that only restate the problem. The geometry adds those that deal out the work.

namespace ropejit {

static_assert(kernel::kTensorPlaces == kMaxTensors && kernel::kAxisPlaces == kMaxAxes);
static_assert(sizeof(kernel::ShiftParams) <= 4096, "older GPUs take no more parameters");

/// As the first group or block of a tensor, marks a place that no tensor takes.
inline constexpr kernel::u32 kNever = ~0U;

/// Validation has bounded every count that goes through here.
constexpr kernel::u32 to_u32(std::int64_t value) { return static_cast<kernel::u32>(value); }

constexpr kernel::Divisor make_divisor(std::int64_t number) {
  const std::uint64_t value = std::max<std::int64_t>(number, 1);
  const auto shift = static_cast<kernel::u32>(std::bit_width(value - 1));
  const std::uint64_t excess = (std::uint64_t{1} << shift) - value;
  return {static_cast<kernel::u32>(value),
          excess == 0 ? 1 : static_cast<kernel::u32>((excess << 32) / value + 1), shift};
}

inline kernel::ViewParams view_params(const View& view) {
  return {view.data,
          view.batch_stride,
          view.token_stride,
          view.head_stride,
          view.channel_stride,
          view.group_stride,
          make_divisor(view.group_size == 0 ? kMaxTokens + 1 : view.group_size)};
}

inline kernel::IndexParams index_params(const IndexView& index) {
  return {index.data,
          index.axis_stride,
          index.sample_stride,
          index.item_stride,
          size_of(index.dtype) == 8 ? 1U : 0U,
          kIndexTypes.has(index.dtype) ? 0U : 1U};
}

inline kernel::TableParams table_params(const Table& table) {
  const auto plane = [](const TablePlane& p) {
    return kernel::PlaneParams{p.data, p.batch_stride, p.row_stride, p.head_stride,
                               p.column_stride};
  };
  return {plane(table.first),         plane(table.second), table.matrix_row_stride,
          table.matrix_column_stride, to_u32(table.rows),  static_cast<float>(table.scale)};
}

inline void fill_positions(const Problem& problem, kernel::PositionParams& p) {
  const Placement& placement = problem.placement;
  p.length = to_u32(problem.tokens);
  p.context_size = to_u32(placement.shard.context_size);
  p.context_rank = to_u32(placement.shard.context_rank);
  p.begin = to_u32(placement.range.begin);
  p.end = to_u32(placement.range.end);
  p.sequences = to_u32(placement.indices.items - 1);
  p.grid_per_sample = 0;
  for (std::int64_t i = 1; placement.indices_on_host && i < placement.indices.samples; ++i) {
    if (grid_sizes(problem, i) != grid_sizes(problem, 0)) p.grid_per_sample = 1;
  }
  std::copy(placement.origin.begin(), placement.origin.end(), p.origin);
  p.offsets = index_params(placement.offsets);
  p.indices = index_params(placement.indices_on_host ? IndexView{} : placement.indices);
}

inline void fill_grid(const Problem& problem, std::int64_t sample, kernel::Divisor* grid) {
  const auto sizes = grid_sizes(problem, sample);
  const auto* const end = sizes.begin() + problem.operation.axes;
  grid[0].value = std::find(sizes.begin(), end, 0) == end ? to_u32(sizes[0]) : 0;
  std::transform(sizes.begin() + 1, end, grid + 1, make_divisor);
}

inline void fill_tensor(const Problem& problem, const Task& task, kernel::TensorParams& t) {
  const std::int64_t heads = working_heads(task);
  const std::int64_t wider = std::max(task.input.heads, task.output.heads);
  t.heads = to_u32(heads);
  t.rotate = task.rotate ? 1 : 0;
  t.normalise = task.normalise ? 1 : 0;
  t.token_offset = to_u32(problem.placement.shard.token_offset + task.first_token);
  t.fan = heads == 0 || heads == wider ? 1 : to_u32(wider / heads);
  t.input = view_params(task.input);
  t.output = view_params(task.output);
  t.scale_address = reinterpret_cast<const float*>(task.scale_tensor);
  t.scale = static_cast<float>(task.scale);
  t.indexed = task.to_slots ? 1 : 0;
  t.capacity = to_u32(task.output.batch * task.output.tokens);
  t.page = make_divisor(task.to_slots ? task.output.tokens : 1);
  std::copy(task.vectors.begin(), task.vectors.end(), t.vectors);
  const bool averages = problem.operation.norm_kind != NormKind::l2 && task.input.heads != 0;
  t.inverse_length = averages ? 1.0F / static_cast<float>(task.reduced_length()) : 1.0F;
}

inline void fill_pages(const PageTable& pages, kernel::Params& params) {
  params.pages = index_params(pages.table);
  params.page_bounds = index_params(pages.bounds);
  params.sequence_ids = index_params(pages.sequences);
  params.sequences = to_u32(pages.count);
  params.page_entries = to_u32(pages.table.items);
}

inline void fill_check(const Problem& problem, kernel::CheckParams& check) {
  check.token_offset = to_u32(problem.placement.shard.token_offset);
  check.first_slot = to_u32(problem.cached.first_token);
  check.slots = to_u32(problem.slots.items);
  check.cache_pages = to_u32(problem.cached.pages);
  check.page_rows = to_u32(problem.cached.page_rows);
  check.most_tokens = most_tokens(problem);
}

inline void fill_output(const Task& task, std::size_t place, kernel::Params& params) {
  params.scale_step[place] = task.scale_stride / size_of(DType::fp32);
  params.writes_back[place] = task.write_back ? 1 : 0;
  if (task.found.heads == 0) return;
  params.found[place] = view_params(task.found);
  params.found[place].members = make_divisor(task.output.heads / task.found.heads);
}

inline void fill_shift(const Problem& problem, kernel::ShiftParams& params) {
  const Cached& cache = problem.source_cache;
  params.sources = index_params(problem.sources);
  params.gathers = problem.tasks[0].from_slots ? 1 : 0;
  params.source_capacity = to_u32(cache.pages * cache.page_rows);
  params.source_pages = to_u32(cache.pages);
  params.in_place = std::ranges::any_of(problem.tasks, &Task::in_place) ? 1 : 0;
  params.writers = reinterpret_cast<kernel::u32*>(problem.writers);
  params.source_page = make_divisor(cache.page_rows);
  for (std::size_t i = 0; i < problem.tasks.size(); ++i)
    params.scales[i] = view_params(problem.tasks[i].input_scales);
}

inline void fill_params(const Problem& problem, kernel::ShiftParams& params) {
  if (problem.operation.shift) fill_shift(problem, params);
  params.table = table_params(problem.table);
  params.rows = index_params(problem.slots);
  if (problem.operation.page_table) fill_pages(problem.pages, params);
  fill_positions(problem, params.positions);
  if (problem.unseen_indices) fill_check(problem, params.check);
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    const Task& task = problem.tasks[i];
    fill_tensor(problem, task, params.tensors[i]);
    fill_output(task, i, params);
  }
  const bool squared = problem.operation.norm_kind == NormKind::l2;
  params.epsilon = static_cast<float>(problem.epsilon * (squared ? problem.epsilon : 1.0));
  std::ranges::copy(problem.placement.shift, params.shift);
  std::ranges::copy(problem.placement.step, params.step);
  params.scale_floor = static_cast<float>(problem.scaling.floor);
  params.spare_bits = problem.scaling.power_of_two ? 0x7fffffU : 0;
  params.pass = problem.scaling.span == ScaleSpan::sequence ? kernel::kClear : kernel::kWrite;
  params.weight_offset = static_cast<float>(problem.weight_offset);
}

}  // namespace ropejit
