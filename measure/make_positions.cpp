#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.hpp"
#include "measure/maker.hpp"

namespace ropejit {
namespace {

/// Scrambled device offsets need this much more room in the table.
constexpr std::int64_t kOffsetRoom = 4;

Tensor make_indices(Maker& maker, const Extents& shape,
                    const std::function<std::int64_t(std::int64_t)>& value,
                    Buffer::Use use = Buffer::Use::table) {
  const Tensor tensor = maker.allocate(use, maker.sometimes() ? DType::int32 : DType::int64, shape);
  Maker::fill(tensor, [&](std::int64_t i) { return static_cast<double>(value(i)); });
  return tensor;
}

/// A `least` of -1 makes a sequence's first token padding.
Tensor maybe_offsets(Maker& maker, std::int64_t sequences, std::int64_t least = -1) {
  if (!maker.sometimes()) return {};
  return make_indices(maker, {maker.sometimes(3) ? 1 : sequences},
                      [&](std::int64_t) { return least + maker.pick(kOffsetRoom - least + 1); });
}

template <class Kind>
void set_offset(Maker& maker, const Tensor& offsets) {
  const std::int64_t offset = maker.workload.offset;
  maker.set("offset", offsets.given() ? Plain(offsets) : Plain(offset));
  if (!offsets.given()) return;
  maker.additions.emplace_back([=](Call& call) { std::get<Kind>(call.positions).offset = offset; });
}

/// A whole sequence, as far as this call reaches.
struct Sequence {
  std::int64_t length = 0, ranks = 1;
  std::int64_t begin = 0;  ///< Of the token range.
};

Sequence make_shard(Maker& maker) {
  const Workload& workload = maker.workload;
  Sequence sequence;
  if (workload.token_offset != 0) maker.set("token_offset", workload.token_offset);
  if (workload.token_offset == 0 && workload.tokens % 2 == 0 && workload.first_stream == 0 &&
      maker.sometimes(3)) {
    sequence.ranks = 2 + maker.pick(2);
    maker.set("context_parallel", Plain::List{sequence.ranks, maker.pick(sequence.ranks)});
  }
  sequence.length = workload.token_offset + workload.tokens * sequence.ranks;
  if (maker.sometimes(3)) {
    const std::int64_t margins = sequence.length / 3 + 1;
    sequence.begin = maker.pick(margins);
    maker.set("token_range", Plain::List{sequence.begin, sequence.length - maker.pick(margins)});
  }
  return sequence;
}

void make_packed(Maker& maker, const Sequence& sequence) {
  const Workload& workload = maker.workload;
  const std::int64_t length = sequence.length;
  const std::int64_t unit = sequence.ranks == 1 ? 1 : 2 * sequence.ranks;
  std::vector<std::int64_t> bounds(workload.sequences + 1);
  for (std::int64_t& bound : bounds) bound = maker.pick(length / unit + 1) * unit;
  std::sort(bounds.begin(), bounds.end());
  bounds.front() = 0;
  if (!maker.sometimes()) bounds.back() = length;
  maker.set("cu_seqlens", make_indices(maker, {workload.sequences + 1},
                                       [&](std::int64_t i) { return bounds[i]; }));
  set_offset<Packed>(maker, maybe_offsets(maker, workload.sequences));
}

std::int64_t make_grid(Maker& maker, const Sequence& sequence) {
  const std::int64_t length = sequence.length;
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
  if (std::reduce(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies()) >
      length - sequence.begin)
    maker.set("token_offset", workload.token_offset);
  Plain::List origin{Plain(workload.offset)};
  for (std::int64_t a = 1; a < axes; ++a) origin.emplace_back(maker.sometimes() ? 2 : 0);
  if (const Tensor start_frames = maybe_offsets(maker, workload.batch, 0); start_frames.given()) {
    origin[0] = start_frames;
    maker.additions.emplace_back([offset = workload.offset](Call& call) {
      std::get<Grid>(call.positions).origin[0] = offset;
    });
  }
  if (maker.operation.fractional) {
    Plain::List steps;
    for (std::int64_t a = 0; a < axes; ++a) steps.emplace_back(maker.uniform(-2.0, 2.0));
    maker.set("step", steps);
    if (axes > 1) origin.back() = maker.uniform(-9.0, 9.0);
  }
  maker.set("origin", origin);
  if (workload.batch == 1 && !maker.sometimes()) {
    maker.set("grid", Plain::list_of(sizes));
  } else {
    const auto size = [&](std::int64_t i) {
      return sizes[i % axes] - (maker.sometimes(4) && sizes[i % axes] > 0 ? 1 : 0);
    };
    const auto use = maker.sometimes() ? Buffer::Use::table : Buffer::Use::host_only;
    maker.set("grid", make_indices(maker, {workload.batch, axes}, size, use));
  }
  return *std::max_element(sizes.begin(), sizes.end());
}

void make_ids(Maker& maker, const Sequence& sequence, std::int64_t rows) {
  Extents shape;
  if (maker.operation.axes > 1) shape.push_back(maker.operation.axes);
  if (!maker.sometimes(3)) shape.push_back(maker.workload.batch);
  shape.push_back(sequence.length - sequence.begin);
  const bool unbounded = maker.operation.table == TableKind::frequencies;
  Tensor ids;
  if (unbounded && maker.sometimes()) {
    ids = maker.allocate(Buffer::Use::table, maker.sometimes() ? DType::fp32 : DType::fp64, shape);
    maker.fill_random(ids, 0.0, 1000.0);
  } else {
    ids = make_indices(maker, shape, [&](std::int64_t) {
      if (unbounded && maker.sometimes()) return maker.pick(2 * kMaxTokens) - kMaxTokens;
      return maker.sometimes(12) ? -1 : maker.pick(rows);
    });
  }
  maker.set("positions", ids);
}

}  // namespace

void make_distances(Maker& maker) {
  const auto distance = [&] {
    const std::int64_t most = maker.sometimes() ? kMaxTokens : 100'000;
    return maker.pick(2 * most) - most;
  };
  const int axes = maker.operation.axes;
  if (!maker.sometimes()) {
    Plain::List by;
    for (int a = 0; a < axes; ++a) by.emplace_back(distance());
    return maker.set("by", by);
  }
  Extents shape;
  if (axes > 1) shape.push_back(axes);
  if (!maker.sometimes(3)) shape.push_back(maker.sometimes(4) ? 1 : maker.workload.batch);
  shape.push_back(maker.sometimes(4) ? 1 : maker.workload.tokens);
  if (maker.sometimes(3)) {
    const Tensor by =
        maker.allocate(Buffer::Use::table, maker.sometimes() ? DType::fp32 : DType::fp64, shape);
    maker.fill_random(by, 0.0, 1000.0);
    return maker.set("by", by);
  }
  maker.set("by", make_indices(maker, shape, [&](std::int64_t) { return distance(); }));
}

std::int64_t make_positions(Maker& maker) {
  const Workload& workload = maker.workload;
  const Sequence sequence = make_shard(maker);
  std::int64_t rows = sequence.length;
  switch (maker.operation.positions) {
    case PositionKind::linear:
      set_offset<Linear>(maker, maybe_offsets(maker, workload.batch));
      break;
    case PositionKind::packed:
      make_packed(maker, sequence);
      break;
    case PositionKind::grid:
      rows = make_grid(maker, sequence);
      break;
    case PositionKind::ids:
      make_ids(maker, sequence, std::max({rows, workload.table_rows, std::int64_t{1}}));
      break;
  }
  return rows + workload.offset + (workload.scramble != 0 ? kOffsetRoom : 0);
}

}  // namespace ropejit
