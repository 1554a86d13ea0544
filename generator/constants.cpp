#include "generator/constants.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/dtype.hpp"
#include "generator/name.hpp"
#include "generator/schedule.hpp"

namespace ropejit {
namespace {

/// "bf16" is the struct Bf16 of types/bf16.cuh.
std::string struct_name(DType dtype) {
  std::string name(name_of(dtype));
  name[0] = static_cast<char>(name[0] - 'a' + 'A');
  return name;
}

/// Declarations, one to a line: at the top level, or as the members of a struct.
struct Declarations {
  bool members = false;
  std::string text{};

  void number(std::string_view name, int value) {
    text += fmt::format("{}constexpr int {} = {};\n", members ? "  static " : "", name, value);
  }

  void flag(std::string_view name, bool value) {
    text += fmt::format("{}constexpr bool {} = {};\n", members ? "  static " : "", name, value);
  }

  void alias(std::string_view name, std::string_view type) {
    text += fmt::format("{}using {} = {};\n", members ? "  " : "", name, type);
  }
};

std::string plug_ins(const Operation& op) {
  const Schedule schedule = schedule_of(op);
  const std::array teams{"lane", "head", "token"};
  return fmt::format(
      "#define ROPE_POSITIONS \"positions/{}.cuh\"\n#define ROPE_AXES \"positions/{}.cuh\"\n"
      "#define ROPE_COEFFICIENTS \"coefficients/{}.cuh\"\n"
      "#define ROPE_TEAM \"schedules/{}_team.cuh\"\n",
      name_of(op.positions), op.axis_order == AxisOrder::round_robin ? "round_robin" : "sections",
      op.table == TableKind::none ? "cos_sin" : name_of(op.table),
      teams.at(static_cast<int>(schedule.team)));
}

std::set<DType> tensor_dtypes(const Operation& op) {
  std::set<DType> used;
  for (const TensorSpec& tensor : op.tensors) {
    used.insert({tensor.input, tensor.output});
    for (const std::optional<DType>& vector : tensor.vectors) {
      if (vector) used.insert(*vector);
    }
  }
  return used;
}

std::string type_declarations(const Operation& op) {
  std::set<DType> used = tensor_dtypes(op);
  used.insert(op.table_dtype);
  if (op.rounding == Rounding::stepwise) used.insert(DType::fp32);
  std::string text;
  for (const DType dtype : used) text += fmt::format("struct {};\n", struct_name(dtype));
  return text;
}

/// Neighbours with the same facts share their code, so a warp that has both does not run it twice.
int next_unlike(const Operation& op, int index) {
  int next = index + 1;
  while (next < kernel::kTensorPlaces && op.tensors[next] == op.tensors[index]) ++next;
  return next;
}

std::string tensor_facts(const Operation& op, int index) {
  const TensorSpec& tensor = op.tensors[index];
  const Lanes lanes = lanes_of(op, tensor.channels);
  Declarations facts{.members = true};
  facts.alias("Input", struct_name(tensor.input));
  facts.alias("Output", struct_name(tensor.output));
  if (op.rounding == Rounding::stepwise) {
    facts.alias("Step", struct_name(step_type(tensor.input, op.table, op.table_dtype)));
  }
  for (const VectorWord& vector : kVectorWords) {
    const std::optional<DType> dtype = tensor.vectors[vector.place];
    if (dtype) facts.alias(vector.type, struct_name(*dtype));
    facts.flag(fmt::format("kHas{}", vector.type), dtype.has_value());
  }
  facts.number("kHeadDim", tensor.channels.head_dim);
  facts.number("kRotaryDim", tensor.channels.rotary_dim);
  facts.number("kRotaryOffset", tensor.channels.rotary_offset);
  facts.number("kLanes", lanes.total);
  facts.number("kRotaryLanes", lanes.rotary);
  facts.number("kLaneThreads", lanes.threads);
  facts.number("kNextUnlike", next_unlike(op, index));
  facts.flag("kAllRotate", lanes.rotary == lanes.total && lanes.total == lanes.threads);
  facts.flag("kKeepsType", tensor.input == tensor.output);
  facts.flag("kCopiesChannels", tensor.channels.rotary_dim < tensor.channels.head_dim);
  facts.flag("kNormalised", tensor.norm != NormScope::none);
  facts.flag("kHadamardBefore", tensor.hadamard == (op.shift ? Hadamard::after : Hadamard::before));
  facts.flag("kHadamardAfter", tensor.hadamard == Hadamard::after);
  facts.flag("kShufflesResults", tensor.needs_whole_head());
  facts.flag("kOnlyRotates", tensor.norm == NormScope::none && !tensor.needs_whole_head());
  facts.flag("kVectorsByHead", tensor.norm == NormScope::across_heads || op.head_vectors);
  facts.flag("kScaled", size_of(tensor.output) == 1 && !op.shift);
  facts.flag("kFindsScales", tensor.scale_blocks != 0);
  if (tensor.scale_blocks != 0) {
    facts.number("kScaleBlocks", tensor.scale_blocks);
    facts.number("kLargest", largest_of(tensor.output));
    facts.flag("kHoldsNan", tensor.output != DType::int8);
  }
  return fmt::format("template <> struct Tensor<{}> {{\n{}}};\n", index, facts.text);
}

std::string list_function(std::string_view name, std::string_view pairs) {
  return fmt::format(
      "__device__ constexpr int {}(int axis) {{\n  constexpr int kPairsPerAxis[] = {{{}}};\n  "
      "return kPairsPerAxis[axis];\n}}\n",
      name, pairs);
}

std::string rotation_constants(const Operation& op) {
  const Channels& channels = op.widest_window();
  const bool interleaved = channels.pairing == Pairing::interleaved;
  Declarations all;
  all.alias("TableType", struct_name(op.table_dtype));
  const bool wide = op.rounding == Rounding::stepwise &&
                    step_type(DType::fp32, op.table, op.table_dtype) == DType::fp64;
  all.alias("Coefficient", wide ? "double" : "float");
  all.flag("kInterleaved", interleaved);
  all.flag("kByAxis", channels.pairing == Pairing::half_by_axis);
  all.flag("kReorders", channels.reorders());
  all.flag("kReadsAdjacent", channels.pairing == Pairing::interleaved_to_half);
  all.flag("kRotates", op.table != TableKind::none);
  all.flag("kLayerNorm", op.norm_kind == NormKind::layer);
  all.flag("kL2Norm", op.norm_kind == NormKind::l2);
  for (const Word& word : kWords) {
    if (word.field.constant != nullptr) all.flag(word.field.constant, word.field.get(op) != 0);
  }
  all.flag("kManyTensors", op.many_tensors || op.shift);
  all.flag("kOutputStages", op.head_scales || op.finds_scales() || op.write_back);
  all.flag("kRepeatHeads", op.head_map == HeadMap::repeat);
  all.flag("kSumHeads", op.head_map == HeadMap::sum);
  all.flag("kPartnersAdjacent", op.per_channel && interleaved);
  all.flag("kPureRotation", !op.per_channel && op.table != TableKind::matrices);
  all.number("kTablePairs", channels.pairs());
  all.flag("kIds", op.positions == PositionKind::ids);
  all.flag("kPacked", op.positions == PositionKind::packed);
  all.flag("kGrid", op.positions == PositionKind::grid);
  all.flag("kHasRows", has_rows(op.table));
  all.flag("kChecksIndices", has_rows(op.table) || op.slots ||
                                 op.positions == PositionKind::packed ||
                                 op.positions == PositionKind::grid);
  all.flag("kOneAxis", op.axes == 1);
  all.number("kAxes", op.axes);
  const std::string split =
      op.axes == 1
          ? std::to_string(channels.pairs())
          : fmt::format("{}", fmt::join(op.split.begin(), op.split.begin() + op.axes, ", "));
  return all.text + list_function("split", split) +
         list_function("section_pairs", fmt::to_string(fmt::join(channels.sections, ", ")));
}

/// Whether any access may be of less than 16 bytes.
bool has_narrow_accesses(const Operation& op, const Lanes& lanes) {
  int bytes = lanes.run * size_of(op.table_dtype);
  for (const DType dtype : tensor_dtypes(op)) bytes = std::min(bytes, lanes.width * size_of(dtype));
  return bytes < 16 || op.strided_table || schedule_of(op).walks;
}

/// Whether a kernel's threads wait at a barrier, and hold little enough to give up registers. They
/// need many others to keep memory busy.
bool wants_occupancy(const Spec& spec, const Lanes& lanes) {
  const Operation& op = spec.operation;
  const int values = lanes.parts * lanes.width;
  const auto is_light = [&](const TensorSpec& tensor) {
    int bytes = size_of(tensor.input);
    for (const auto& vector : tensor.vectors) bytes += vector ? size_of(*vector) : 0;
    return spec.knobs.heads_per_thread * values * bytes <= 128;
  };
  return schedule_of(op).team == Team::token && spec.knobs.heads_per_thread > 1 && values <= 8 &&
         lanes.total == lanes.threads && !op.norm_after && op.norm_kind != NormKind::layer &&
         std::ranges::all_of(op.tensors, is_light);
}

/// They only limit a thread's registers, since no block has more than `kMaxBlockSize` threads.
struct LaunchBounds {
  int threads = kMaxBlockSize, blocks = 0;  ///< With 0 blocks, ptxas may choose fewer registers.
};

LaunchBounds launch_bounds(const Spec& spec, const Lanes& lanes) {
  constexpr LaunchBounds k64Registers{512, 2};
  constexpr LaunchBounds k80Registers{768};
  constexpr LaunchBounds k96Registers{640};
  const Operation& op = spec.operation;
  // A norm with a dynamic scale would take 97, and lose a fifth of its threads on a multiprocessor.
  const bool tight = op.finds_scales() && op.shared_norm() == NormScope::per_head;
  LaunchBounds bounds = tight && spec.knobs.heads_per_thread <= 3 ? k96Registers : LaunchBounds{};
  // Left to itself, ptxas waits for one probe of the search among packed sequences before it
  // issues the next.
  if (op.positions == PositionKind::packed || op.backward) {
    bounds.blocks = 1;
  } else if (wants_occupancy(spec, lanes)) {
    bounds = op.table == TableKind::frequencies ? k80Registers : k64Registers;  // Sines need more.
  }
  return bounds;
}

std::string schedule_constants(const Spec& spec) {
  const Operation& op = spec.operation;
  const Lanes lanes = lanes_of(op, op.widest_window());
  const Team team = schedule_of(op).team;
  Declarations all;
  all.number("kWidth", lanes.width);
  all.number("kParts", lanes.parts);
  all.number("kHeads", spec.knobs.heads_per_thread);
  all.number("kRun", lanes.run);
  all.number("kSums", !op.backward ? 1 : op.norm_kind == NormKind::layer ? 3 : 2);
  const LaunchBounds bounds = launch_bounds(spec, lanes);
  all.number("kMaxBlockSize", bounds.threads);
  all.number("kMinBlocks", bounds.blocks);
  all.number("kParkedValues", parked_values(spec));
  all.flag("kMixedTensors", distinct_tensors(op) > 1);
  all.flag("kNarrowAccesses", has_narrow_accesses(op, lanes));
  all.flag("kNarrowOutputs", std::ranges::all_of(op.tensors, [](const TensorSpec& tensor) {
             return size_of(tensor.output) <= 2;
           }));
  all.flag("kLaneTeam", team == Team::lane);
  all.flag("kWholeTokens", schedule_of(op).whole_tokens);
  all.flag("kFolded", lanes.parts == 2 && lanes.width > 1 &&
                          op.widest_window().pairing == Pairing::interleaved);
  all.flag("kHeadTeam", team == Team::head);
  all.flag("kTokenTeam", team == Team::token);
  const auto joins_first = [&](const TensorSpec& tensor) {
    return shares_section(op, op.tensors[0], tensor);
  };
  all.flag("kSmall", spec.knobs.small);
  all.flag("kOneSection", spec.knobs.small && std::ranges::all_of(op.tensors, joins_first));
  all.flag("kKeepTable", spec.knobs.hints >= CacheHints::keep_table);
  all.flag("kStreamLoads", spec.knobs.hints >= CacheHints::stream_loads);
  all.flag("kStreamStores", spec.knobs.hints >= CacheHints::stream_both);
  return all.text;
}

}  // namespace

std::string spec_header(const Spec& spec) {
  const Operation& op = spec.operation;
  std::string text = fmt::format("#pragma once\n\n{}\n{}template <int kIndex> struct Tensor;\n",
                                 plug_ins(op), type_declarations(op));
  for (int i = 0; i < kernel::kTensorPlaces; i = next_unlike(op, i)) text += tensor_facts(op, i);
  return fmt::format("{}\n{}{}", text, rotation_constants(op), schedule_constants(spec));
}

}  // namespace ropejit
