#include "generator/name.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/dtype.hpp"
#include "base/fail.hpp"
#include "base/names.hpp"
#include "base/text.hpp"

namespace ropejit {
namespace {

constexpr std::size_t kLongestName = 400;

constexpr std::array<std::string_view, 2> kAxisOrderNames{"split", "robin"};

/// An entry for each tensor, without those at the end that repeat.
template <class Coefficient>
std::string by_tensor(const Operation& op, const Coefficient& entry) {
  std::vector<std::string> entries;
  for (const TensorSpec& tensor : op.tensors) entries.push_back(fmt::to_string(entry(tensor)));
  while (entries.size() > 1 && entries.back() == entries.rbegin()[1]) entries.pop_back();
  return fmt::to_string(fmt::join(entries, "."));
}

std::string types_of(const TensorSpec& tensor) {
  std::string word(name_of(tensor.input));
  if (tensor.output != tensor.input) word += fmt::format("_to_{}", name_of(tensor.output));
  for (const VectorWord& vector : kVectorWords) {
    if (const auto dtype = tensor.vectors[vector.place])
      word += fmt::format("_{}_{}", vector.in_name, name_of(*dtype));
  }
  if (tensor.scale_blocks != 0) word += fmt::format("_scales_{}", tensor.scale_blocks);
  if (tensor.hadamard != Hadamard::none)
    word += fmt::format("_hadamard_{}", kHadamardNames[static_cast<int>(tensor.hadamard)]);
  return word;
}

std::string pairing_word(const Channels& channels) {
  const auto& sections = channels.sections;
  const auto* end = sections.end();
  while (end != sections.begin() && end[-1] == 0) --end;
  return fmt::format("{}{}", kPairingNames[static_cast<int>(channels.pairing)],
                     fmt::join(sections.begin(), end, "."));
}

/// Walks through the words of a name. It is lenient; the caller compares with the canonical name.
class NameReader {
 public:
  explicit NameReader(std::string_view name)
      : name_(name.substr(0, kLongestName)), words_(split_text(name_, '-')) {}

  Operation operation() {
    Operation op;
    read_sizes(op, &Channels::head_dim, expect_prefix("d", "a head_dim such as d128"));
    for (TensorSpec& tensor : op.tensors) tensor.channels.rotary_dim = tensor.channels.head_dim;
    if (peek().starts_with('r')) read_sizes(op, &Channels::rotary_dim, next().substr(1));
    if (peek().starts_with('o')) read_sizes(op, &Channels::rotary_offset, next().substr(1));
    read_pairing(op);
    op.conjugate = take("conj");
    read_types(op);
    op.positions = expect<PositionKind>(kPositionNames, next(), "a kind of positions");
    read_split(op);
    const std::vector<std::string_view> table = split_text(next(), '.');
    op.table = expect<TableKind>(kTableNames, table[0], "a kind of table");
    op.table_dtype = dtype(table.back());
    for (const Word& word : kWords) {
      if (!word.field.in_name[0].empty()) word.field.set(op, optional_choice(word.field.in_name));
    }
    const auto has_weight = [](const TensorSpec& tensor) {
      return tensor.vectors[kernel::kWeight].has_value();
    };
    for (TensorSpec& tensor : op.tensors) {
      if (!has_weight(tensor) && std::ranges::any_of(op.tensors, has_weight))
        tensor.norm = NormScope::none;
    }
    op.width = number<std::uint8_t>(expect_prefix("w", "an access width such as w8"));
    return op;
  }

  Knobs knobs() {
    return {number<std::uint8_t>(expect_prefix("h", "heads per thread such as h2")),
            static_cast<CacheHints>(optional_choice(std::span(kHintNames).subspan(1))),
            take("small")};
  }

  [[noreturn]] void reject(std::string_view reason) const {
    std::string shown(name_);
    std::replace_if(
        shown.begin(), shown.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
    refuse("'{}' is not a kernel name: {}", shown, reason);
  }

 private:
  [[nodiscard]] std::string_view peek() const { return at_ < words_.size() ? words_[at_] : ""; }

  std::string_view next() {
    const std::string_view word = peek();
    ++at_;
    return word;
  }

  bool take(std::string_view word) {
    const bool found = !word.empty() && peek() == word;
    if (found) ++at_;
    return found;
  }

  [[noreturn]] void reject_word(std::string_view expected) const {
    reject(fmt::format("word {} should be {}", at_, expected));
  }

  std::string_view expect_prefix(std::string_view prefix, std::string_view expected) {
    const std::string_view word = next();
    if (!word.starts_with(prefix)) reject_word(expected);
    return word.substr(prefix.size());
  }

  template <class T>
  [[nodiscard]] T number(std::string_view digits) const {
    const std::optional<T> value = parse_integer<T>(digits);
    if (!value) reject_word("a letter and a small number");
    return *value;
  }

  void read_sizes(Operation& op, std::uint16_t Channels::*size, std::string_view word) const {
    const std::vector<std::string_view> entries = split_text(word, '.');
    for (std::size_t i = 0; i < kMaxTensors; ++i) {
      op.tensors[i].channels.*size =
          number<std::uint16_t>(entries[std::min(i, entries.size() - 1)]);
    }
  }

  void read_pairing(Operation& op) {
    const std::string_view word = next();
    const std::size_t digits = std::min(word.find_first_of("0123456789"), word.size());
    const auto pairing =
        expect<Pairing>(kPairingNames, word.substr(0, digits), "a pairing: half or interleaved");
    std::array<std::uint16_t, kMaxAxes> sections{};
    if (digits < word.size()) read_axes(word.substr(digits), sections);
    for (TensorSpec& tensor : op.tensors) {
      tensor.channels.pairing = pairing;
      tensor.channels.sections = sections;
    }
  }

  /// Returns how many there are.
  std::size_t read_axes(std::string_view word, std::array<std::uint16_t, kMaxAxes>& pairs) const {
    const auto sections = split_text(word, '.');
    if (sections.size() > kMaxAxes) reject_word("a split of at most four axes");
    for (std::size_t a = 0; a < sections.size(); ++a) pairs[a] = number<std::uint16_t>(sections[a]);
    return sections.size();
  }

  template <class Enum, std::size_t N>
  [[nodiscard]] Enum expect(const std::array<std::string_view, N>& names, std::string_view word,
                            std::string_view expected) const {
    const std::optional<Enum> found = find_named<Enum>(names, word);
    if (!found) reject_word(expected);
    return *found;
  }

  /// Counts `names` from 1, and gives 0 for none of them.
  int optional_choice(std::span<const std::string_view> names) {
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (take(names[i])) return static_cast<int>(i) + 1;
    }
    return 0;
  }

  [[nodiscard]] DType dtype(std::string_view word) const {
    const std::optional<DType> found = dtype_named(word);
    if (!found) reject_word("made of dtypes such as bf16");
    return *found;
  }

  void read_types(Operation& op) {
    const std::vector<std::string_view> entries = split_text(next(), '.');
    for (std::size_t i = 0; i < kMaxTensors; ++i) {
      const auto parts = split_text(entries[std::min(i, entries.size() - 1)], '_');
      TensorSpec& tensor = op.tensors[i];
      tensor.input = tensor.output = dtype(parts[0]);
      for (std::size_t k = 1; k + 1 < parts.size(); k += 2) {
        if (parts[k] == "scales") {
          tensor.scale_blocks = number<std::uint8_t>(parts[k + 1]);
          continue;
        }
        if (parts[k] == "hadamard") {
          tensor.hadamard = expect<Hadamard>(kHadamardNames, parts[k + 1], "after or before");
          continue;
        }
        const DType named = dtype(parts[k + 1]);
        if (parts[k] == "to") tensor.output = named;
        for (const VectorWord& vector : kVectorWords) {
          if (parts[k] == vector.in_name) tensor.vectors[vector.place] = named;
        }
      }
    }
  }

  void read_split(Operation& op) {
    for (std::size_t order = 0; order < kAxisOrderNames.size(); ++order) {
      if (!peek().starts_with(kAxisOrderNames[order])) continue;
      op.axis_order = static_cast<AxisOrder>(order);
      op.axes = static_cast<std::uint8_t>(
          read_axes(next().substr(kAxisOrderNames[order].size()), op.split));
      return;
    }
  }

  std::string_view name_;
  std::vector<std::string_view> words_;
  std::size_t at_ = 0;
};

template <class Parsed>
Parsed canonical(const Parsed& parsed, std::string_view name, const NameReader& reader) {
  validate(Spec{parsed});
  if (name_of(parsed) != name) reader.reject(fmt::format("did you mean {}?", name_of(parsed)));
  return parsed;
}

}  // namespace

std::string name_of(const Operation& op) {
  const auto sizes = [&](std::uint16_t Channels::*size) {
    return by_tensor(op, [&](const TensorSpec& tensor) { return tensor.channels.*size; });
  };
  const std::string widths = sizes(&Channels::head_dim);
  const std::string windows = sizes(&Channels::rotary_dim);
  const std::string offsets = sizes(&Channels::rotary_offset);
  std::string name = "d" + widths;
  const auto add = [&](std::string_view word, bool wanted = true) {
    if (wanted && !word.empty()) name.append("-").append(word);
  };
  add("r" + windows, windows != widths);
  add("o" + offsets, offsets != "0");
  add(pairing_word(op.widest_window()));
  add("conj", op.conjugate);
  add(by_tensor(op, types_of));
  add(name_of(op.positions));
  add(fmt::format("{}{}", kAxisOrderNames[static_cast<int>(op.axis_order)],
                  fmt::join(op.split.begin(), op.split.begin() + op.axes, ".")),
      op.axes > 1);
  add(fmt::format("{}.{}", name_of(op.table), name_of(op.table_dtype)));
  for (const Word& word : kWords) {
    const int value = word.field.get != nullptr ? word.field.get(op) : 0;
    if (value != 0) add(word.field.in_name.at(value - 1));
  }
  add(fmt::format("w{}", op.width));
  return name;
}

std::string name_of(const Spec& spec) {
  const bool hinted = spec.knobs.hints != CacheHints::none;
  return fmt::format("{}-h{}{}{}{}", name_of(spec.operation), spec.knobs.heads_per_thread,
                     hinted ? "-" : "", hinted ? name_of(spec.knobs.hints) : "",
                     spec.knobs.small ? "-small" : "");
}

Operation parse_operation(std::string_view name) {
  NameReader reader(name);
  return canonical(reader.operation(), name, reader);
}

Operation parse_loosely(std::string_view name) { return NameReader(name).operation(); }

Spec parse_spec(std::string_view name) {
  NameReader reader(name);
  return canonical(Spec{reader.operation(), reader.knobs()}, name, reader);
}

}  // namespace ropejit
