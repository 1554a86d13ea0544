#include <algorithm>
#include <cmath>

#include "base/arithmetic.hpp"
#include "measure/maker.hpp"

namespace ropejit {
namespace {

/// Scrambled device offsets run from below zero to past this much room in the table.
constexpr std::int64_t kOffsetRoom = 4;

Tensor make_indices(Maker& maker, const Extents& shape,
                    const std::function<std::int64_t(std::int64_t)>& value,
                    Buffer::Use use = Buffer::Use::table) {
  const Tensor tensor = maker.allocate(use, maker.sometimes() ? DType::int32 : DType::int64, shape);
  Maker::fill(tensor, [&](std::int64_t i) { return static_cast<double>(value(i)); });
  return tensor;
}

Tensor maybe_offsets(Maker& maker, std::int64_t sequences) {
  if (!maker.sometimes()) return {};
  return make_indices(maker, {maker.sometimes(3) ? 1 : sequences},
                      [&](std::int64_t) { return maker.pick(3 * kOffsetRoom) - kOffsetRoom; });
}

/// Returns the tokens of a whole sequence, as far as this call reaches.
std::int64_t make_shard(Maker& maker) {
  const Workload& workload = maker.workload;
  Shard& shard = maker.call.shard;
  shard.token_offset = workload.token_offset;
  if (shard.token_offset == 0 && workload.tokens % 2 == 0 && maker.sometimes(3)) {
    shard.context_size = 2 + maker.pick(2);
    shard.context_rank = maker.pick(shard.context_size);
  }
  const std::int64_t length = shard.token_offset + workload.tokens * shard.context_size;
  if (maker.sometimes(3)) {
    const std::int64_t begin = maker.pick(length / 3 + 1);
    maker.call.token_range = {begin, length - maker.pick(length / 3 + 1)};
  }
  return length;
}

void make_packed(Maker& maker, std::int64_t length) {
  const Workload& workload = maker.workload;
  const std::int64_t unit =
      maker.call.shard.context_size == 1 ? 1 : 2 * maker.call.shard.context_size;
  std::vector<std::int64_t> bounds(workload.sequences + 1);
  for (std::int64_t& bound : bounds) bound = maker.pick(length / unit + 1) * unit;
  std::sort(bounds.begin(), bounds.end());
  if (!maker.sometimes(4)) bounds.front() = 0;
  if (!maker.sometimes()) bounds.back() = length;
  maker.call.positions =
      Packed{.cu_seqlens = make_indices(maker, {workload.sequences + 1},
                                        [&](std::int64_t i) { return bounds[i]; }),
             .offset = workload.offset,
             .offsets = maybe_offsets(maker, workload.sequences)};
}

std::int64_t make_grid(Maker& maker, std::int64_t length) {
  const Workload& workload = maker.workload;
  const std::int64_t axes = maker.operation.axes;
  std::vector<std::int64_t> sizes = workload.grid;
  if (sizes.empty()) {
    const auto side =
        std::max<std::int64_t>(std::llround(std::pow(length, 1.0 / static_cast<double>(axes))), 1);
    sizes.assign(axes, side);
    sizes[0] = length;
    for (std::int64_t a = 1; a < axes; ++a) sizes[0] = ceil_div(sizes[0], side);
  }
  Grid grid;
  for (std::int64_t a = 0; a < axes; ++a)
    grid.origin.push_back(a == 0 ? workload.offset : maker.sometimes() ? 2 : 0);
  grid.start_frames = maybe_offsets(maker, workload.batch);
  if (workload.batch == 1 && !maker.sometimes()) {
    grid.sizes = {sizes.begin(), sizes.end()};
  } else {
    grid.sample_sizes = make_indices(
        maker, {workload.batch, axes},
        [&](std::int64_t i) {
          return sizes[i % axes] - (maker.sometimes(4) && sizes[i % axes] > 0 ? 1 : 0);
        },
        maker.sometimes() ? Buffer::Use::table : Buffer::Use::host_only);
  }
  maker.call.positions = grid;
  return *std::max_element(sizes.begin(), sizes.end());
}

void make_ids(Maker& maker, std::int64_t length, std::int64_t rows) {
  Extents shape;
  if (maker.operation.axes > 1) shape.push_back(maker.operation.axes);
  if (!maker.sometimes(3)) shape.push_back(maker.workload.batch);
  shape.push_back(length - maker.call.token_range.begin);
  const bool unbounded = maker.operation.table == TableKind::frequencies;
  Tensor ids;
  if (unbounded && maker.sometimes()) {
    ids = maker.allocate(Buffer::Use::table, maker.sometimes() ? DType::fp32 : DType::fp64, shape);
    maker.fill_random(ids, 0.0, 1000.0);
  } else {
    ids = make_indices(maker, shape, [&](std::int64_t) {
      if (unbounded && maker.sometimes()) return maker.pick(2 * kMaxTokens) - kMaxTokens;
      return maker.sometimes(12) ? (maker.sometimes() ? -1 : rows + kOffsetRoom) : maker.pick(rows);
    });
  }
  maker.call.positions = Ids{ids};
}

}  // namespace

std::int64_t make_positions(Maker& maker) {
  const Workload& workload = maker.workload;
  std::int64_t rows = make_shard(maker);
  switch (maker.operation.positions) {
    case PositionKind::linear:
      maker.call.positions = Linear{workload.offset, maybe_offsets(maker, workload.batch)};
      break;
    case PositionKind::packed:
      make_packed(maker, rows);
      break;
    case PositionKind::grid:
      rows = make_grid(maker, rows);
      break;
    case PositionKind::ids:
      make_ids(maker, rows, std::max({rows, workload.table_rows, std::int64_t{1}}));
      break;
  }
  return rows + workload.offset + (workload.scramble != 0 ? kOffsetRoom : 0);
}

}  // namespace ropejit
