#include "cli/kernel_options.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/axes.hpp"
#include "base/text.hpp"
#include "cli/spelling.hpp"
#include "generator/name.hpp"
#include "generator/variants.hpp"

namespace ropejit::cli {
namespace {

using Words = std::vector<std::string>;

constexpr DTypeSet kTableTypes{DType::fp16, DType::bf16,      DType::fp32,
                               DType::fp64, DType::complex64, DType::complex128};

/// Those of the table of words that --help shows.
constexpr std::string_view kCommonFlags[]{"head-dim",  "rotary-dim", "pairing", "split", "dtype",
                                          "out-dtype", "positions",  "table",   "norm",  "slots"};

constexpr int kMostCombinations = 100'000;

/// Replaces each item by one for each value, which `set` puts in. No values change nothing.
template <class Item, class Value, class Setter>
void multiply(std::vector<Item>& items, const std::vector<Value>& values, const Setter& set) {
  if (values.empty()) return;
  std::vector<Item> products;
  for (const Item& item : items) {
    for (const Value& value : values) set(products.emplace_back(item), value);
  }
  items = std::move(products);
}

void set_split(Operation& op, const PerAxis& given, bool round_robin) {
  const int rotary_dim = op.widest_window().rotary_dim;
  const PerAxis split = in_pairs(given, rotary_dim);
  if (2 * std::accumulate(split.begin(), split.end(), std::int64_t{0}) != rotary_dim) {
    misuse(
        "--split is {}, but must add up to the {} rotated pairs, or in even numbers to their {} "
        "channels; see --head-dim and --rotary-dim",
        fmt::join(given, ","), rotary_dim / 2, rotary_dim);
  }
  for (TensorSpec& tensor : op.tensors) {
    if (tensor.channels.pairing == Pairing::half_by_axis)
      std::copy(split.begin(), split.end(), tensor.channels.sections.begin());
  }
  // As in a call, a split changes nothing where all axes have the same coordinate.
  if (split.size() == 1 || op.positions == PositionKind::linear ||
      op.positions == PositionKind::packed) {
    return;
  }
  op.axes = static_cast<std::uint8_t>(split.size());
  op.axis_order = round_robin ? AxisOrder::round_robin : AxisOrder::sections;
  std::copy(split.begin(), split.end(), op.split.begin());
}

/// Calls `set(tensor, item)` with each tensor's item of a word such as "192:64", whose last one
/// stands for all further tensors.
template <class Setter>
void vary_each(std::vector<Operation>& ops, const Arguments& arguments, const char* option,
               const Setter& set) {
  multiply(ops, arguments.list(option), [&](Operation& op, const std::string& word) {
    const std::vector<std::string_view> items = split_text(word, ':');
    if (items.size() > kMaxTensors) {
      misuse("--{} is '{}', but a call has {} tensors at most", option, word, kMaxTensors);
    }
    for (std::size_t i = 0; i < kMaxTensors; ++i)
      set(op.tensors[i], items[std::min(i, items.size() - 1)]);
  });
}

void vary_channels(std::vector<Operation>& ops, const Arguments& arguments) {
  const auto vary = [&](const char* option, std::uint16_t Channels::*size, int least, int most) {
    vary_each(ops, arguments, option, [&](TensorSpec& tensor, std::string_view item) {
      tensor.channels.*size =
          static_cast<std::uint16_t>(read_integer(option, std::string(item), least, most));
    });
  };
  vary("head-dim", &Channels::head_dim, 2, kMaxHeadDim);
  vary("rotary-offset", &Channels::rotary_offset, 0, kMaxHeadDim - 2);
  for (Operation& op : ops) {
    for (TensorSpec& tensor : op.tensors) {
      Channels& own = tensor.channels;
      own.rotary_dim = static_cast<std::uint16_t>(std::max(own.head_dim - own.rotary_offset, 2));
    }
  }
  vary("rotary-dim", &Channels::rotary_dim, 2, kMaxHeadDim);
  multiply(ops, given_pairings(arguments), [](Operation& op, Pairing pairing) {
    for (TensorSpec& tensor : op.tensors) tensor.channels.pairing = pairing;
  });
}

void vary_shape(std::vector<Operation>& ops, const Arguments& arguments) {
  vary_channels(ops, arguments);
  multiply(ops, arguments.list("positions"), [](Operation& op, const std::string& word) {
    op.positions = read_choice<PositionKind>("positions", word, kPositionNames);
  });
  const PerAxis split = given_split(arguments);
  if (split.empty()) {
    if (arguments.has("round-robin")) misuse("--round-robin needs --split");
    return;
  }
  for (Operation& op : ops) set_split(op, split, arguments.has("round-robin"));
}

template <class Setter>
void vary_dtype(std::vector<Operation>& ops, const Arguments& arguments, const char* option,
                DTypeSet allowed, const Setter& set) {
  vary_each(ops, arguments, option, [&](TensorSpec& tensor, std::string_view item) {
    set(tensor, read_dtype(option, item, allowed));
  });
}

void vary_outputs(std::vector<Operation>& ops, const Arguments& arguments) {
  vary_dtype(ops, arguments, "out-dtype", kOutputTypes,
             [](TensorSpec& tensor, DType dtype) { tensor.output = dtype; });
  vary_each(ops, arguments, "dynamic-scales", [](TensorSpec& tensor, std::string_view item) {
    tensor.scale_blocks = static_cast<std::uint8_t>(
        read_integer("dynamic-scales", std::string(item), 0, kMaxScaleBlocks));
  });
}

void vary_tensors(std::vector<Operation>& ops, const Arguments& arguments) {
  vary_dtype(ops, arguments, "dtype", arguments.has("shift") ? kOutputTypes : kInputTypes,
             [](TensorSpec& tensor, DType dtype) { tensor.input = tensor.output = dtype; });
  vary_outputs(ops, arguments);
  for (const VectorWord& vector : kVectorWords) {
    const char* const flag = kWords[vector.row].flag.name;
    vary_dtype(ops, arguments, flag, kRealTypes,
               [&](TensorSpec& tensor, DType dtype) { tensor.vectors[vector.place] = dtype; });
    if (vector.of_norm() && arguments.has(flag) && !arguments.has("norm"))
      misuse("--{} needs --norm", flag);
  }
}

/// A tensor without a norm has no weight or bias. One with a norm always has a weight, by default
/// in the input's type.
void match_vectors_to_norm(TensorSpec& tensor) {
  for (const VectorWord& vector : kVectorWords) {
    if (!vector.of_norm()) continue;
    std::optional<DType>& dtype = tensor.vectors[vector.place];
    if (vector.place == kernel::kWeight) dtype = dtype.value_or(tensor.input);
    if (tensor.norm == NormScope::none) dtype.reset();
  }
}

void vary_choices(std::vector<Operation>& ops, const Arguments& arguments) {
  for (const Word& word : kWords) {
    if (word.field.choices.empty()) continue;
    multiply(ops, arguments.list(word.flag.name), [&](Operation& op, const std::string& text) {
      word.field.set(op, read_choice<int>(word.flag.name, text, word.field.choices));
    });
  }
  for (Operation& op : ops) std::ranges::for_each(op.tensors, match_vectors_to_norm);
}

void set_table_dtype(Operation& op, DType dtype) {
  op.table_dtype = dtype;
  if (!kComplexTypes.has(dtype)) return;
  op.table = TableKind::complex;
  op.table_dtype = dtype == DType::complex64 ? DType::fp32 : DType::fp64;
}

void vary_table(std::vector<Operation>& ops, const Arguments& arguments) {
  multiply(ops, arguments.list("table"), [&](Operation& op, const std::string& word) {
    const std::string plain = plain_word(word);
    if (plain == "complex64" || plain == "complex128") {
      return set_table_dtype(op, read_dtype("table", word, kComplexTypes));
    }
    // A packed table is cos and sin with other strides.
    op.table = read_choice<TableKind>("table", plain == "packed" ? "cos_sin" : word, kTableNames);
    if (op.table == TableKind::frequencies) op.table_dtype = DType::fp64;
    if (op.table != TableKind::none) return;
    for (const char* option : {"rotary-dim", "rotary-offset", "pairing", "interleaved"}) {
      if (arguments.has(option))
        misuse("--table none rotates nothing, so it takes no --{}", option);
    }
    for (TensorSpec& tensor : op.tensors)
      tensor.channels = {tensor.channels.head_dim, 0, 0, Pairing::interleaved};
  });
  multiply(ops, arguments.list("table-dtype"), [&](Operation& op, const std::string& word) {
    const bool may_be_complex = !arguments.has("table") || op.table == TableKind::complex;
    set_table_dtype(op, read_dtype("table-dtype", word, may_be_complex ? kTableTypes : kRealTypes));
  });
}

Operation with_switches(Operation op, const Arguments& arguments) {
  for (const Word& word : kWords) {
    const bool is_switch = word.field.set != nullptr && word.field.choices.empty();
    if (is_switch && word.flag.name != nullptr && arguments.has(word.flag.name))
      word.field.set(op, 1);
  }
  return op;
}

/// The output options say how q, k and v are written, and a shift reads that k.
std::vector<Operation> shifts_of_given_caches(const Operation& shift, const Arguments& arguments) {
  std::vector<Operation> ops{shift};
  vary_outputs(ops, arguments);
  for (Operation& op : ops) {
    TensorSpec keys = op.tensors[1];
    keys.input = keys.output;
    keys.hadamard = arguments.has("hadamard") ? Hadamard::after : Hadamard::none;
    op.tensors.fill(keys);
    op.page_table = arguments.has("page-table");
    op.width = static_cast<std::uint8_t>(widest_access(op));
  }
  return ops;
}

Operation starting_point(const Arguments& arguments) {
  Operation op = with_switches({}, arguments);
  if (op.shift) {
    op.slots = true;
    op.positions = PositionKind::ids;
    op.table = TableKind::frequencies;
    op.table_dtype = DType::fp64;
    return op;
  }
  if (!arguments.has("split") || arguments.has("positions")) return op;
  // A bare split means what Wan does.
  op.positions = PositionKind::grid;
  if (!arguments.has("table") && !arguments.has("table-dtype") && !op.per_channel &&
      !op.strided_table) {
    set_table_dtype(op, DType::complex128);
  }
  return op;
}

std::vector<Operation> described_operations(const Arguments& arguments) {
  std::vector<Operation> ops{starting_point(arguments)};
  vary_shape(ops, arguments);
  vary_tensors(ops, arguments);
  vary_choices(ops, arguments);
  vary_table(ops, arguments);
  for (Operation& op : ops) op.width = static_cast<std::uint8_t>(widest_access(op));
  multiply(ops, arguments.integers("width", 1, 8),
           [](Operation& op, auto n) { op.width = static_cast<std::uint8_t>(n); });
  for (const Operation& op : ops) as_usage([&] { validate(Spec{op}); });
  return ops;
}

Choice named_kernel(const std::string& name) {
  // Of a name's words, only heads per thread is an 'h' and a digit.
  const std::vector<std::string_view> words = split_text(name, '-');
  const bool whole = std::any_of(words.begin(), words.end(), [](std::string_view word) {
    return word.starts_with('h') && parse_integer<int>(word.substr(1));
  });
  if (!whole) return {as_usage([&] { return parse_operation(name); })};
  const Spec spec = as_usage([&] { return parse_spec(name); });
  return {spec.operation, spec.knobs};
}

Words describing_options(const Arguments& arguments) {
  Words names = arguments.given(shape_options());
  for (const std::string& name : arguments.given(kernel_options())) {
    if (name != "kernel") names.push_back(name);
  }
  return names;
}

OptionGroup with_flags(OptionGroup group, bool of_shape) {
  for (const Word& word : kWords) {
    const Flag& flag = word.flag;
    if (flag.name == nullptr || flag.of_shape != of_shape) continue;
    const bool rare = std::ranges::count(kCommonFlags, std::string_view(flag.name)) == 0;
    group.options.push_back({flag.name, flag.value, flag.help, rare});
  }
  return group;
}

/// The list of --split is one value.
std::vector<const char*> multiplying_options() {
  std::vector<const char*> names;
  for (const OptionGroup& group : with_kernel_options({})) {
    for (const Option& option : group.options) {
      if (option.value != nullptr && option.name != std::string_view("split"))
        names.push_back(option.name);
    }
  }
  names.push_back("arch");
  return names;
}

}  // namespace

OptionGroup shape_options() { return with_flags({"Channels and axes", {}}, true); }

OptionGroup kernel_options() {
  const Option by_name{"kernel", "NAME",
                       "a name that 'cache list' or an error gave, in place of other options"};
  return with_flags({"Kernel", {by_name}}, false);
}

OptionGroup knob_options() {
  return {"Knobs, which are for speed",
          {{"heads-per-thread", "N", "1 to 8", true},
           {"hints", "KIND", "cache hints: none, keep_table, stream_loads or stream_both", true}}};
}

std::vector<OptionGroup> with_kernel_options(std::vector<OptionGroup> groups) {
  groups.insert(groups.end(), {shape_options(), kernel_options(), knob_options()});
  return groups;
}

bool describes_operation(const Arguments& arguments) {
  return !describing_options(arguments).empty();
}

void refuse_description(const Arguments& arguments, std::string_view source,
                        const std::vector<std::string>& apart_from) {
  for (const std::string& name : describing_options(arguments)) {
    if (std::count(apart_from.begin(), apart_from.end(), name) != 0) continue;
    misuse("--{} does not go with {}, which decides that; give one of them", name, source);
  }
}

void limit_combinations(const Arguments& arguments, std::size_t token_counts) {
  auto count = static_cast<double>(token_counts);  // No integer holds every product.
  Words factors;
  for (const char* option : multiplying_options()) {
    const std::size_t values = arguments.list(option).size();
    if (values < 2) continue;
    count *= static_cast<double>(values);
    factors.push_back(fmt::format("{} of --{}", values, option));
  }
  if (count <= kMostCombinations) return;
  if (token_counts > 1) factors.push_back(fmt::format("{} of --tokens", token_counts));
  misuse(
      "the lists make {:.0f} combinations ({}), but a run takes {} at most; shorten them, or share "
      "them among several runs",
      count, fmt::join(factors, " x "), kMostCombinations);
}

std::vector<Choice> chosen_kernels(const Arguments& arguments) {
  std::vector<Choice> choices;
  if (arguments.has("kernel")) {
    refuse_description(arguments, "--kernel");
    for (const std::string& name : arguments.list("kernel")) choices.push_back(named_kernel(name));
  } else {
    for (const Operation& op : described_operations(arguments)) choices.push_back({op});
  }
  return choices;
}

std::vector<Operation> with_given_outputs(const Operation& operation, const Arguments& arguments) {
  if (operation.shift) return shifts_of_given_caches(operation, arguments);
  std::vector<Operation> ops{with_switches(operation, arguments)};
  ops[0].shift = false;
  if (arguments.has("hadamard")) {
    // Beside q and k, a call may have tensors that it only copies.
    for (TensorSpec& copied : std::span(ops.emplace_back(Operation(ops[0])).tensors).subspan(2))
      copied.hadamard = Hadamard::none;
  }
  vary_outputs(ops, arguments);
  vary_choices(ops, arguments);
  for (Operation& op : ops) op.width = static_cast<std::uint8_t>(widest_access(op));
  return ops;
}

std::vector<Operation> with_given_weights(const Operation& operation, const Arguments& arguments) {
  if (!arguments.has("weight-dtype")) return {};
  std::vector<Operation> ops{operation};
  vary_dtype(ops, arguments, "weight-dtype", kRealTypes, [](TensorSpec& tensor, DType dtype) {
    for (const VectorWord& vector : kVectorWords) {
      if (vector.of_norm() && tensor.vectors[vector.place]) tensor.vectors[vector.place] = dtype;
    }
  });
  return ops;
}

std::vector<Pairing> given_pairings(const Arguments& arguments) {
  arguments.allow_one_of({"pairing", "interleaved"});
  if (arguments.has("interleaved")) return {Pairing::interleaved};
  std::vector<Pairing> pairings;
  for (const std::string& word : arguments.list("pairing")) {
    const bool in_full = plain_word(word) == "half_split";
    pairings.push_back(read_choice<Pairing>("pairing", in_full ? "half" : word, kPairingNames));
  }
  return pairings;
}

PerAxis given_split(const Arguments& arguments) {
  const std::vector<std::int64_t> split = arguments.integers("split", 0, kMaxHeadDim);
  if (split.size() > kMaxAxes) {
    misuse("--split has {} axes, but may have {} at most", split.size(), kMaxAxes);
  }
  return {split.begin(), split.end()};
}

std::vector<int> given_heads_per_thread(const Arguments& arguments) {
  const auto numbers = arguments.integers("heads-per-thread", 1, kMaxHeadsPerThread);
  return {numbers.begin(), numbers.end()};
}

std::vector<CacheHints> given_hints(const Arguments& arguments) {
  std::vector<CacheHints> hints;
  for (const std::string& word : arguments.list("hints")) {
    hints.push_back(read_choice<CacheHints>("hints", word, kHintNames));
  }
  return hints;
}

std::vector<Spec> specs_of(const Choice& choice, const Arguments& arguments) {
  std::vector<Spec> specs = choice.knobs ? std::vector{Spec{choice.operation, *choice.knobs}}
                                         : default_variants(choice.operation);
  multiply(specs, given_heads_per_thread(arguments), [](Spec& spec, int n) {
    spec.knobs.heads_per_thread = static_cast<std::uint8_t>(n);
    spec.knobs.small &= n == 1;
  });
  multiply(specs, given_hints(arguments), [](Spec& spec, CacheHints h) { spec.knobs.hints = h; });
  std::vector<Spec> distinct;
  for (const Spec& spec : specs) {
    if (std::count(distinct.begin(), distinct.end(), spec) == 0) distinct.push_back(spec);
  }
  return distinct;
}

void add_backwards(std::vector<Choice>& choices) {
  const std::size_t forwards = choices.size();
  for (std::size_t i = 0; i < forwards; ++i) {
    if (const auto op = backward_of(choices[i].operation)) choices.push_back({*op});
  }
  if (forwards != 0 && choices.size() == forwards) {
    misuse(
        "--backward is given, but {} has none: slots, 8-bit outputs and the backward of a norm "
        "have no gradient",
        name_of(choices[0].operation));
  }
}

}  // namespace ropejit::cli
