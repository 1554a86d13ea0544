#include <cmath>

#include "base/axes.hpp"
#include "base/fail.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {
namespace {

using Kind = Coefficients::Kind;

/// Reads the first `rank` dimensions of `array` as batch, rows, heads and columns.
/// Returns the number of columns.
std::int64_t set_plane(const Array& array, int rank, Layout layout, Table& table,
                       TablePlane& plane) {
  if (rank < 2 || rank > 4) {
    refuse("{} has shape {}, but a table has rows and columns, and at most batch and heads besides",
           array.name, array.shape());
  }
  const Dimensions at = rank == 4 ? dimensions_of(layout) : Dimensions{rank - 3, rank - 2, -1};
  table.rows = array.size[at.tokens];
  if (table.rows > kMaxTokens) refuse("{} has more than {} rows", array.name, kMaxTokens);
  table.batch = at.batch < 0 ? 1 : array.size[at.batch];
  table.heads = at.heads < 0 ? 1 : array.size[at.heads];
  plane = {.data = array.data,
           .batch_stride = at.batch < 0 ? 0 : array.stride[at.batch],
           .row_stride = array.stride[at.tokens],
           .head_stride = at.heads < 0 ? 0 : array.stride[at.heads],
           .column_stride = array.stride[rank - 1]};
  return array.size[rank - 1];
}

/// The plane that starts `bytes` after another. Tensors with no memory yet keep a null pointer.
TablePlane shifted(TablePlane plane, std::int64_t bytes) {
  if (plane.data != nullptr) plane.data += bytes;
  return plane;
}

const char* table_name(Kind kind) {
  switch (kind) {
    case Kind::cos_sin:
      return "cos";
    case Kind::angles:
      return "angles";
    case Kind::matrices:
      return "matrices";
    case Kind::frequencies:
      return "frequencies";
    default:
      return "table";
  }
}

void read_sin(const Call& call, const Array& cos, Arguments& arguments, Table& table) {
  const Array& sin = arguments.read(call.coefficients.second, named("sin"), {cos.dtype});
  if (sin.rank != cos.rank ||
      !std::equal(cos.size.begin(), cos.size.begin() + cos.rank, sin.size.begin())) {
    refuse("sin has shape {}, but cos has {}", sin.shape(), cos.shape());
  }
  set_plane(sin, sin.rank, call.layout, table, table.second);
}

std::int64_t read_frequencies(const Array& array, double scale, Table& table) {
  if (array.rank != 1) refuse("frequencies has shape {}, but must be [pairs]", array.shape());
  if (!std::isfinite(static_cast<float>(scale))) refuse("scale is {}, but must be finite", scale);
  table.kind = TableKind::frequencies;
  table.first = {.data = array.data, .column_stride = array.stride[0]};
  table.scale = scale;
  return array.size[0];
}

std::int64_t read_matrices(const Array& array, Layout layout, Table& table) {
  const int rank = array.rank - 2;
  if (rank < 2 || array.size[rank] != 2 || array.size[rank + 1] != 2) {
    refuse("matrices has shape {}, but must end in [rows, pairs, 2, 2]", array.shape());
  }
  table.kind = TableKind::matrices;
  table.matrix_row_stride = array.stride[rank];
  table.matrix_column_stride = array.stride[rank + 1];
  return set_plane(array, rank, layout, table, table.first);
}

/// Returns the number of columns, not counting the sines of a packed table.
std::int64_t read_table(const Call& call, Arguments& arguments, Table& table) {
  const Coefficients& given = call.coefficients;
  table.name = table_name(given.kind);
  const Array& array = arguments.read(given.first, named(table.name),
                                      given.kind == Kind::complex ? kComplexTypes : kRealTypes);
  table.dtype = array.dtype;
  if (given.kind == Kind::frequencies) return read_frequencies(array, given.scale, table);
  if (given.scale != 1.0) refuse("scale is {}, but only frequencies take one", given.scale);
  if (given.kind == Kind::matrices) return read_matrices(array, call.layout, table);

  const std::int64_t columns = set_plane(array, array.rank, call.layout, table, table.first);
  if (given.kind == Kind::cos_sin) {
    read_sin(call, array, arguments, table);
  } else if (given.kind == Kind::angles) {
    table.kind = TableKind::angles;
  } else if (given.kind == Kind::complex) {
    table.dtype = array.dtype == DType::complex64 ? DType::fp32 : DType::fp64;
    table.second = shifted(table.first, size_of(table.dtype));
  } else {
    if (columns % 2 != 0)
      refuse("table has {} columns, but cos then sin makes an even number", columns);
    table.second = shifted(table.first, columns / 2 * table.first.column_stride);
    return columns / 2;
  }
  return columns;
}

std::int64_t offset_of(const Call& call, std::size_t index) {
  return call.tensors[index].rotary_offset.value_or(call.rotary_offset);
}

/// What the tensors' windows allow the table's width to be.
struct Room {
  std::int64_t given;     ///< The widest rotary_dim, or 0.
  std::int64_t channels;  ///< The most that every tensor could rotate.
};

Room find_room(const Call& call, const Problem& problem) {
  std::int64_t given = call.rotary_dim;
  std::int64_t room = kMaxHeadDim;
  const bool any_rotates = std::ranges::any_of(problem.tasks, &Task::rotate);
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    const std::int64_t own = call.tensors[i].rotary_dim.value_or(0);
    if (any_rotates ? !problem.tasks[i].rotate : i != 0) continue;
    const std::int64_t head_dim = problem.tasks[i].head_dim();
    const std::int64_t offset = offset_of(call, i);
    if (offset < 0 || offset >= head_dim)
      refuse("rotary_offset is {}, but head_dim is {}", offset, head_dim);
    if (own != 0) given = given == 0 ? own : std::max(given, own);
    room = std::min(room, head_dim - offset);
  }
  return {given, room};
}

void check_window(std::int64_t width, const char* source, std::int64_t head_dim,
                  std::int64_t offset) {
  if (width < 2 || width % 2 != 0) {
    refuse("rotary_dim is {}{}, but must be even and positive", width, source);
  }
  if (width > head_dim - offset) {
    refuse("rotary_dim is {}{}, but head_dim {} with rotary_offset {} leaves {} channels", width,
           source, head_dim, offset, head_dim - offset);
  }
}

void resolve_windows(const Call& call, std::int64_t columns, Problem& problem) {
  const Kind kind = call.coefficients.kind;
  const bool may_be_per_channel = kind == Kind::cos_sin || kind == Kind::angles;
  const Room room = find_room(call, problem);
  const std::int64_t as_pairs = 2 * std::min(columns, kMaxTokens);
  const bool pairs_fit = !may_be_per_channel || as_pairs <= room.channels;
  const std::int64_t width = room.given != 0 ? room.given : pairs_fit ? as_pairs : as_pairs / 2;
  const bool any_rotates = std::ranges::any_of(problem.tasks, &Task::rotate);
  std::int64_t widest = 0;
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    Channels& channels = problem.tasks[i].spec.channels;
    const std::int64_t given = call.tensors[i].rotary_dim.value_or(call.rotary_dim);
    std::int64_t own = given != 0 ? given : width;
    std::int64_t offset = offset_of(call, i);
    if (any_rotates ? problem.tasks[i].rotate : i == 0) {
      check_window(own, given == 0 ? ", from the table's columns" : "", channels.head_dim, offset);
      widest = std::max(widest, own);
    } else if (own != width || offset < 0 || offset > channels.head_dim - own) {
      own = offset = 0;  // A copy keeps its neighbours' window, and kernel, only where that fits.
    }
    channels.rotary_dim = static_cast<std::uint16_t>(own);
    channels.rotary_offset = static_cast<std::uint16_t>(offset);
    channels.pairing = call.pairing;
  }
  Table& table = problem.table;
  table.pairs = widest / 2;
  table.per_channel = may_be_per_channel && columns == widest;
  // A split already says how many pairs there are. With only two columns, the row of position 0
  // would look like one that holds each value twice.
  table.check_columns = may_be_per_channel && pairs_fit && columns % 2 == 0 && columns > 2 &&
                        call.split.empty() &&
                        call.coefficients.check_columns.value_or(room.given == 0);
  if (!table.per_channel && columns != table.pairs) {
    refuse("{} has {} columns, but rotary_dim {} makes {} pairs", table.name, columns, widest,
           table.pairs);
  }
}

void resolve_pairing(const Call& call, Problem& problem) {
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    Task& task = problem.tasks[i];
    Channels& channels = task.spec.channels;
    if (channels.reorders() && task.rotate && task.in_place)
      refuse("{} is its input, but this pairing moves channels", operand_name(i, "output"));
    if (call.pairing != Pairing::half_by_axis) continue;
    if (call.split.empty() || call.axis_order != AxisOrder::sections)
      refuse("the pairing half_by_axis needs a split, and no round robin");
    if (task.rotate && channels.pairs() != problem.table.pairs)
      refuse("the pairing half_by_axis needs one rotary_dim for all tensors");
    // Positions check that they add up.
    std::ranges::transform(in_pairs(call.split, 2 * problem.table.pairs), channels.sections.begin(),
                           [](std::int64_t pairs) { return static_cast<std::uint16_t>(pairs); });
  }
}

void resolve_no_rotation(const Call& call, Problem& problem) {
  const auto has_window = [](const Operand& operand) {
    return operand.rotary_dim || operand.rotary_offset;
  };
  const auto* linear = std::get_if<Linear>(&call.positions);
  if (linear == nullptr || linear->offset != 0 || linear->offsets.given() || !call.split.empty() ||
      call.rotary_dim != 0 || call.rotary_offset != 0 || call.pairing != Pairing::half_split ||
      call.conjugate || call.rounding != Rounding::once || call.coefficients.scale != 1.0 ||
      call.token_range.begin != 0 || call.token_range.end != TokenRange{}.end ||
      std::ranges::any_of(call.tensors, has_window)) {
    refuse("the call has options of a rotation, but no coefficients; give both or neither");
  }
  problem.table.kind = TableKind::none;
  for (Task& task : problem.tasks) {
    task.spec.channels.rotary_dim = 0;
    task.spec.channels.pairing = Pairing::interleaved;  // A thread's channels are then adjacent.
  }
}

void check_broadcast(const Problem& problem) {
  const Table& table = problem.table;
  if (table.batch != 1 && table.batch != problem.batch) {
    refuse("{} has batch {}, but the tensors have {}", table.name, table.batch, problem.batch);
  }
  if (table.heads == 1) return;
  for (const Task& task : problem.tasks) {
    const std::int64_t heads = std::min(task.input.heads, task.output.heads);
    if (task.rotate && heads != table.heads) {
      refuse("{} has {} heads, but a tensor has {}; check the layout", table.name, table.heads,
             heads);
    }
  }
}

}  // namespace

void resolve_coefficients(const Call& call, Arguments& arguments, Problem& problem) {
  if (only_normalises(call)) return resolve_no_rotation(call, problem);
  resolve_windows(call, read_table(call, arguments, problem.table), problem);
  resolve_pairing(call, problem);
  check_broadcast(problem);
}

}  // namespace ropejit
