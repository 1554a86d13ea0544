#include <fmt/format.h>

#include <cmath>

#include "base/axes.hpp"
#include "base/fail.hpp"
#include "runtime/host/locate.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {
namespace {

// On the host, coordinates pass through fp64 on their way to an angle.
constexpr std::int64_t kMaxOffset = std::int64_t{1} << 52;

/// Of positions that need not be a table's rows.
constexpr DTypeSet kCoordinateTypes{DType::fp32, DType::fp64, DType::int32, DType::int64};

std::int64_t checked_offset(std::int64_t offset, const char* name) {
  if (offset > kMaxOffset || offset < -kMaxOffset) {
    refuse("{} is {}, but must lie within 2^52 of zero", name, offset);
  }
  return offset;
}

void resolve_split(const Call& call, std::int64_t pairs, Operation& operation) {
  if (call.split.empty()) return;
  const PerAxis split = in_pairs(call.split, 2 * pairs);
  const bool round_robin = call.axis_order == AxisOrder::round_robin;
  std::int64_t total = 0;
  for (const std::int64_t section : split) {
    const bool fits = section >= (round_robin ? 1 : 0) && section <= pairs;
    total += fits ? section : pairs + 1;
  }
  if (total != pairs) {
    refuse("split is [{}], but must deal out the {} pairs of rotary_dim {}",
           fmt::join(call.split, ", "), pairs, 2 * pairs);
  }
  // Where every axis has the same coordinate, the split changes nothing.
  const bool one_coordinate = std::holds_alternative<Linear>(call.positions) ||
                              std::holds_alternative<Packed>(call.positions);
  if (one_coordinate || split.size() == 1) return;
  if (round_robin && pairs_dealt(split, pairs) != split) {
    refuse(
        "split is [{}], but a round robin over {} pairs gives the axes [{}]; pass that split, or "
        "leave out round_robin for sections",
        fmt::join(call.split, ", "), pairs, fmt::join(pairs_dealt(split, pairs), ", "));
  }
  operation.axes = static_cast<std::uint8_t>(split.size());
  operation.axis_order = call.axis_order;
  for (std::size_t a = 0; a < split.size(); ++a) {
    operation.split[a] = static_cast<std::uint16_t>(split[a]);
  }
}

void resolve_sequence(const Call& call, Problem& problem) {
  const auto& [token_offset, size, rank, partial] = call.shard;
  const bool own_offsets = std::ranges::any_of(
      call.tensors, [](const Operand& each) { return each.token_offset.has_value(); });
  if (size < 1 || size > kMaxTokens || rank < 0 || rank >= size) {
    refuse("context_rank is {}, but context_size is {}", rank, size);
  }
  if (token_offset < 0 || token_offset > kMaxTokens - problem.tokens * size) {
    refuse("token_offset is {} for {} tokens on {} rank(s), but a sequence has 0 to {} tokens",
           token_offset, problem.tokens, size, kMaxTokens);
  }
  if (size > 1 && token_offset != 0) {
    refuse("token_offset is {}, but context parallelism places the tokens itself", token_offset);
  }
  if (size > 1 && own_offsets)
    refuse("a tensor has its own token_offset, but context parallelism places the tokens itself");
  if (size > 1 && problem.tokens % 2 != 0 && !std::holds_alternative<Packed>(call.positions)) {
    refuse("context parallelism needs two equal chunks, but there are {} tokens", problem.tokens);
  }
  const auto& [begin, end] = call.token_range;
  if (begin < 0 || end < begin) refuse("token_range is [{}, {}), which is no range", begin, end);
  problem.placement.shard = {token_offset, size, rank, partial || token_offset != 0 || own_offsets};
  problem.placement.range = {std::min(begin, kMaxTokens), std::min(end, kMaxTokens)};
}

class PositionReader {
 public:
  PositionReader(Arguments& arguments, Problem& problem)
      : arguments_(arguments), problem_(problem), placement_(problem.placement) {}

  void operator()(const Linear& linear) {
    placement_.origin[0] = checked_offset(linear.offset, "offset");
    read_offsets(linear.offsets, "offsets", problem_.batch);
  }

  void operator()(const Packed& packed) {
    placement_.kind = PositionKind::packed;
    if (problem_.batch != 1) {
      refuse("cu_seqlens needs tensors of [tokens, heads, head_dim], but the batch is {}",
             problem_.batch);
    }
    const Array& bounds = arguments_.read(packed.cu_seqlens, named("cu_seqlens"), kIndexTypes);
    if (bounds.rank != 1 || bounds.size[0] < 1 || bounds.size[0] > kMaxTokens) {
      refuse("cu_seqlens has shape {}, but must be [sequences + 1]", bounds.shape());
    }
    placement_.indices = {.data = bounds.data,
                          .dtype = bounds.dtype,
                          .item_stride = bounds.stride[0],
                          .items = bounds.size[0]};
    placement_.origin[0] = checked_offset(packed.offset, "offset");
    read_offsets(packed.offsets, "offsets", bounds.size[0] - 1);
  }

  void operator()(const Grid& grid) {
    placement_.kind = PositionKind::grid;
    if (grid.sizes.empty() != grid.sample_sizes.given()) {
      refuse("a grid needs either sizes or sample_sizes");
    }
    if (grid.sizes.empty()) {
      read_sample_sizes(grid.sample_sizes);
    } else {
      check_axes("grid", static_cast<std::int64_t>(grid.sizes.size()));
      std::copy(grid.sizes.begin(), grid.sizes.end(), placement_.sizes.begin());
    }
    if (!grid.origin.empty()) check_axes("origin", static_cast<std::int64_t>(grid.origin.size()));
    for (std::size_t a = 0; a < grid.origin.size(); ++a) {
      placement_.origin[a] = checked_offset(grid.origin[a], "origin");
    }
    read_offsets(grid.start_frames, "start_frames", problem_.batch);
    read_fractions(grid.shift, "a fractional origin", placement_.shift);
    read_fractions(grid.step, "step", placement_.step);
  }

  void operator()(const Ids& given) {
    placement_.kind = PositionKind::ids;
    const DTypeSet allowed =
        problem_.table.kind == TableKind::frequencies ? kCoordinateTypes : kIndexTypes;
    const Array& ids = arguments_.read(given.ids, named("position ids"), allowed);
    const int axes = problem_.operation.axes;
    const int first = axes > 1 || ids.rank == 3 ? 1 : 0;
    const bool batched = ids.rank == first + 2;
    if (!batched && ids.rank != first + 1) {
      refuse("position ids have shape {}, but must be [{}tokens] or [{}batch, tokens]", ids.shape(),
             first == 1 ? "axes, " : "", first == 1 ? "axes, " : "");
    }
    if (first == 1) check_axes("position ids", ids.size[0]);
    placement_.indices = {.data = ids.data,
                          .dtype = ids.dtype,
                          .axis_stride = first == 1 ? ids.stride[0] : 0,
                          .sample_stride = batched ? ids.stride[first] : 0,
                          .item_stride = ids.stride[ids.rank - 1],
                          .axes = axes,
                          .samples = batched ? ids.size[first] : 1,
                          .items = ids.size[ids.rank - 1]};
    check_samples(ids, placement_.indices.samples, problem_.batch);
    check_id_count(ids);
  }

 private:
  void check_axes(const char* name, std::int64_t axes) const {
    if (axes != problem_.operation.axes) {
      refuse("{} has {} axes, but split has {}; give the pairs of each axis in split", name, axes,
             problem_.operation.axes);
    }
  }

  void read_fractions(const SmallList<double, kMaxAxes>& given, const char* name,
                      std::array<double, kMaxAxes>& kept) {
    if (given.empty()) return;
    check_axes(name, static_cast<std::int64_t>(given.size()));
    if (problem_.table.kind != TableKind::frequencies)
      refuse("{} needs frequencies, since {} has only whole rows", name, problem_.table.name);
    if (!std::ranges::all_of(given, [](double value) { return std::isfinite(value); }))
      refuse("{} is [{}], but must be finite", name, fmt::join(given, ", "));
    std::ranges::copy(given, kept.begin());
    problem_.operation.fractional = true;
  }

  static void check_samples(const Array& array, std::int64_t found, std::int64_t wanted) {
    if (found != 1 && found != wanted) {
      refuse("{} has shape {}: {} entries for {} sequences", array.name, array.shape(), found,
             wanted);
    }
  }

  void check_id_count(const Array& ids) const {
    const std::int64_t found = placement_.indices.items;
    const std::int64_t needed = rotated_span(problem_).end;
    // A shard may be handed the ids of the whole sequence. Otherwise a surplus is a mistake.
    const bool sharded = placement_.shard.token_offset != 0 || placement_.shard.context_size != 1;
    if (found < needed || (found > needed && !sharded && placement_.range.end == kMaxTokens)) {
      refuse(
          "position ids have shape {}, but each sample has {} tokens that need an id; if that is "
          "not so, pass the layout, such as 'bhsd' if heads come before tokens",
          ids.shape(), needed);
    }
  }

  void read_offsets(const Tensor& tensor, const char* name, std::int64_t sequences) {
    if (!tensor.given()) return;
    const Array& offsets = arguments_.read(tensor, named(name), kIndexTypes);
    if (offsets.rank > 1) refuse("{} has shape {}, but must be a vector", name, offsets.shape());
    check_samples(offsets, offsets.elements, sequences);
    placement_.offsets = {.data = offsets.data,
                          .dtype = offsets.dtype,
                          .sample_stride = offsets.rank == 1 ? offsets.stride[0] : 0,
                          .samples = offsets.elements};
  }

  void read_sample_sizes(const Tensor& tensor) {
    placement_.indices_on_host = tensor.device == kHost;
    const Array& sizes = placement_.indices_on_host
                             ? arguments_.read_from_host(tensor, named("grid"), kIndexTypes)
                             : arguments_.read(tensor, named("grid"), kIndexTypes);
    if (sizes.rank != 2) refuse("grid has shape {}, but must be [batch, axes]", sizes.shape());
    check_axes("grid", sizes.size[1]);
    check_samples(sizes, sizes.size[0], problem_.batch);
    placement_.indices = {.data = sizes.data,
                          .dtype = sizes.dtype,
                          .axis_stride = sizes.stride[1],
                          .sample_stride = sizes.stride[0],
                          .axes = sizes.size[1],
                          .samples = sizes.size[0]};
  }

  Arguments& arguments_;
  Problem& problem_;
  Placement& placement_;
};

/// [rows] or [batch, rows], after a dimension for the axes if there are several. A size of 1, whose
/// stride is 0, stands for all.
IndexView read_row_distances(const Array& by, const Problem& problem) {
  const int axes = problem.operation.axes;
  const int first = axes > 1 ? 1 : 0;
  const int rank = by.rank - first;
  const std::int64_t samples = rank == 2 ? by.size[first] : 1;
  const std::int64_t items = rank > 0 ? by.size[by.rank - 1] : 1;
  const bool flat = rank == 1 && items == problem.batch * problem.tokens;
  const bool fits =
      (samples == 1 || samples == problem.batch) && (items == 1 || items == problem.tokens || flat);
  if (rank < 0 || rank > 2 || !fits || (axes > 1 && by.size[0] != axes)) {
    refuse(
        "by has shape {}, but needs [{}{}, {}]: {}the batch and the rows, where 1 stands for all",
        by.shape(), axes > 1 ? fmt::format("{}, ", axes) : "", problem.batch, problem.tokens,
        axes > 1 ? "the axes of the split, " : "");
  }
  const std::int64_t item_stride = rank > 0 ? by.stride[by.rank - 1] : 0;
  const std::int64_t sample_stride = rank == 2 ? by.stride[first] : 0;
  return {.data = by.data,
          .dtype = by.dtype,
          .axis_stride = axes > 1 ? by.stride[0] : 0,
          .sample_stride = flat && problem.batch > 1 ? problem.tokens * item_stride : sample_stride,
          .item_stride = item_stride,
          .axes = axes,
          .samples = problem.batch,
          .items = problem.tokens};
}

}  // namespace

void resolve_distances(const Call& call, const PerAxis& by, Arguments& arguments,
                       Problem& problem) {
  resolve_split(call, problem.table.pairs, problem.operation);
  Placement& placement = problem.placement;
  placement.kind = PositionKind::ids;
  placement.range = {0, kMaxTokens};
  const Tensor& by_row = std::get<Ids>(call.positions).ids;
  if (by.empty() != by_row.given()) refuse("a shift needs either by or by_row");
  if (by.empty()) {
    placement.indices =
        read_row_distances(arguments.read(by_row, named("by"), kCoordinateTypes), problem);
    return;
  }
  const std::size_t axes = problem.operation.axes;
  if (by.size() != 1 && by.size() != axes)
    refuse("by has {} axes, but split has {}; give one distance for each", by.size(), axes);
  for (std::size_t a = 0; a < axes; ++a)
    placement.origin[a] = checked_offset(by[a % by.size()], "by");
}

void resolve_positions(const Call& call, Arguments& arguments, Problem& problem) {
  resolve_split(call, problem.table.pairs, problem.operation);
  resolve_sequence(call, problem);
  std::visit(PositionReader(arguments, problem), call.positions);
}

}  // namespace ropejit
