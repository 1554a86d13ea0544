#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include "generator/spec.hpp"

// Every option is a row of `kWords`, which spells it for Python, the command line, kernel names and
// the templates. Caches and scripts hold these words, so each keeps its meaning for good.

namespace ropejit {

// ---- The values of choices, in the order of their enums. JSON has them too.

template <class... Words>
constexpr auto spelled(Words... words) {
  return std::array<std::string_view, sizeof...(Words)>{words...};
}

inline constexpr auto kPairingNames =
    spelled("half", "interleaved", "half_by_axis", "interleaved_to_half", "half_to_interleaved");
inline constexpr auto kLayoutNames = spelled("bshd", "bhsd", "sbhd");
inline constexpr auto kPositionNames = spelled("linear", "packed", "grid", "ids");
inline constexpr auto kTableNames =
    spelled("cos_sin", "complex", "angles", "matrices", "frequencies", "none");
inline constexpr auto kHeadMapNames = spelled("same", "repeat", "sum");
inline constexpr auto kNormNames = spelled("none", "per_head", "across_heads");
inline constexpr auto kNormKindNames = spelled("rms", "layer", "l2");
inline constexpr auto kHadamardNames = spelled("none", "after", "before");
inline constexpr auto kRoundingNames = spelled("once", "stepwise");
inline constexpr auto kScaleSpanNames = spelled("token", "sequence");
inline constexpr auto kHintNames = spelled("none", "keep_table", "stream_loads", "stream_both");

// ---- The columns

/// What a keyword's value may hold besides numbers and text. Data may have a gradient.
enum class Holds : std::uint8_t { no_array, data, indices };

struct Flag {
  const char* name = nullptr;
  const char* value = nullptr;  ///< How the help calls its value; null for a switch.
  const char* help = nullptr;
  bool of_shape = false;  ///< With a model, it corrects the config.
};

/// A switch or a choice that is compiled in.
struct Field {
  int (*get)(const Operation&) = nullptr;
  void (*set)(Operation&, int) = nullptr;
  /// For each value from 1 on, its word near the end of a kernel's name. Rows are in that order.
  std::array<std::string_view, 2> in_name{};
  std::span<const std::string_view> choices{};  ///< Empty for a switch.
  const char* constant = nullptr;               ///< A switch's name in the templates.
};

/// A dense vector that each operand may bring, with an element for each channel.
struct VectorField {
  kernel::Vector place = kernel::kVectors;
  Tensor Operand::*member = nullptr;
  std::string_view in_name{};  ///< "by" makes bf16_by_fp32.
  const char* type = nullptr;  ///< "Weight" gives the templates T::Weight and T::kHasWeight.
  Tensor Gradient::*gradient = nullptr;

  /// It comes with a norm, spans what the norm's weight does, and gets a gradient. Any other vector
  /// spans a head, and has no part in a backward.
  [[nodiscard]] constexpr bool of_norm() const { return gradient != nullptr; }
};

struct Word {
  const char* keyword = nullptr;  ///< In a request.
  Holds holds = Holds::no_array;
  bool only_in_shift = false;
  Flag flag{};
  Field field{};
  VectorField vector{};
};

template <auto kMember>
constexpr Field field_of(std::array<std::string_view, 2> in_name, const char* constant = nullptr,
                         std::span<const std::string_view> choices = {}) {
  if constexpr (std::is_invocable_v<decltype(kMember), Operation&>) {
    using Value = std::remove_cvref_t<decltype(Operation{}.*kMember)>;
    return {[](const Operation& op) { return static_cast<int>(op.*kMember); },
            [](Operation& op, int value) { op.*kMember = static_cast<Value>(value); }, in_name,
            choices, constant};
  } else {
    using Value = std::remove_cvref_t<decltype(TensorSpec{}.*kMember)>;
    return {[](const Operation& op) {
              return static_cast<int>(std::ranges::max(op.tensors, {}, kMember).*kMember);
            },
            [](Operation& op, int value) {
              for (TensorSpec& tensor : op.tensors) tensor.*kMember = static_cast<Value>(value);
            },
            in_name, choices, constant};
  }
}

// ---- The table. A row with a `field` or a `vector` needs no more code to be named, parsed, listed
// in the help, set by its flag and handed to the templates.

// clang-format off
inline constexpr Word kWords[] = {
  {.keyword = "head_dim", .flag = {"head-dim", "N", "channels of a head (default: 128); A:B gives each tensor its own", true}},
  {.keyword = "rotary_dim",
   .flag = {"rotary-dim", "N", "channels that rotate (default: all from the offset on)", true}},
  {.keyword = "rotary_offset",
   .flag = {"rotary-offset", "N", "the first of them (default: 0)", true}},
  {.keyword = "pairing",
   .flag = {"pairing", "KIND",
            "half (default), interleaved, half_by_axis, interleaved_to_half or half_to_interleaved",
            true}},
  {.keyword = "interleaved",
   .flag = {"interleaved", nullptr, "the same as --pairing interleaved", true}},
  {.keyword = "split",
   .flag = {"split", "T,H,W", "pairs, or channels, for each of up to four axes", true}},
  {.keyword = "round_robin",
   .flag = {"round-robin", nullptr, "deal pairs to the axes in turn, as Qwen3-VL does", true}},

  {.flag = {"dtype", "TYPE",
            "inputs: fp16, bf16 (default) or fp32; A:B gives each tensor its own"}},
  {.keyword = "out_dtype",
   .flag = {"out-dtype", "TYPE",
            "outputs: those, fp8, e5m2 or int8, as in bf16:fp8:fp8 (default: as the inputs)"}},
  {.keyword = "layout"},
  {.keyword = "fused"},
  {.keyword = "streams"},
  {.keyword = "rotate"},
  {.keyword = "conjugate",
   .flag = {"conjugate", nullptr, "apply the transposed rotation"},
   .field = field_of<&Operation::conjugate>({}, "kConjugate")},

  {.keyword = "positions", .holds = Holds::data,
   .flag = {"positions", "KIND",
            "linear, packed, grid or ids (default: linear; grid with --split)"}},
  {.keyword = "offset", .holds = Holds::indices},
  {.keyword = "cu_seqlens", .holds = Holds::indices},
  {.keyword = "grid", .holds = Holds::indices},
  {.keyword = "origin", .holds = Holds::indices},
  {.keyword = "step",
   .flag = {"fractional", nullptr, "a grid has a fractional origin or step"},
   .field = field_of<&Operation::fractional>({"fractional"}, "kFractional")},
  {.keyword = "token_offset"},
  {.keyword = "context_parallel"},
  {.keyword = "token_range"},

  {.keyword = "cos", .holds = Holds::data},
  {.keyword = "sin", .holds = Holds::data},
  {.keyword = "table", .holds = Holds::data,
   .flag = {"table", "KIND",
            "cos_sin, complex, angles, matrices, frequencies, or none for a norm alone (default: "
            "cos_sin; complex128 with --split and no --positions)"}},
  {.keyword = "angles", .holds = Holds::data},
  {.keyword = "matrices", .holds = Holds::data},
  {.keyword = "frequencies", .holds = Holds::data},
  {.keyword = "scale"},
  {.keyword = "check_columns"},
  {.flag = {"table-dtype", "TYPE",
            "fp16, bf16, fp32, fp64, complex64 or complex128 (default: fp32; fp64 for "
            "frequencies)"}},
  {.flag = {"per-channel", nullptr, "the table has a column for each channel, not each pair"},
   .field = field_of<&Operation::per_channel>({"per_channel"}, "kTablePerChannel")},
  {.flag = {"per-head", nullptr, "the table differs between heads"},
   .field = field_of<&Operation::per_head>({"per_head"}, "kTablePerHead")},
  {.flag = {"strided-table", nullptr, "the table's columns are not adjacent and aligned"},
   .field = field_of<&Operation::strided_table>({"strided"}, "kStridedTable")},

  {.keyword = "hadamard",
   .flag = {"hadamard", nullptr, "a Walsh-Hadamard transform of each head follows the rotation"},
   .field = field_of<&TensorSpec::hadamard>({})},

  {.keyword = "inplace"},
  {.keyword = "out", .holds = Holds::data},
  {.keyword = "out_layout"},
  {.keyword = "out_scale", .holds = Holds::data,
   .flag = {"head-scales", nullptr, "an 8-bit output has a given scale for each head"},
   .field = field_of<&Operation::head_scales>({"head_scales"})},
  {.keyword = "dynamic_scale", .holds = Holds::data,
   .flag = {"dynamic-scales", "N", "the scales found for each head of an 8-bit output, as in 0:1:1 (default: 0)"}},
  {.keyword = "scale_span",
   .flag = {"scale-span", "SPAN", "what shares a dynamic scale: token (default) or sequence"},
   .field = field_of<&Operation::scale_span>({"two_passes"}, "kTwoPasses", kScaleSpanNames)},
  {.keyword = "scale_floor"},
  {.keyword = "scale_pow2"},
  {.keyword = "write_back",
   .flag = {"write-back", nullptr, "an input gets its result too, beside the output"},
   .field = field_of<&Operation::write_back>({"write_back"}, "kWritesBack")},
  {.keyword = "out_heads",
   .flag = {"head-map", "KIND", "output heads: same (default), repeat or sum"},
   .field = field_of<&Operation::head_map>({"repeat", "sum"}, nullptr, kHeadMapNames)},
  {.flag = {"grouped", nullptr, "heads lie in groups with a stride of their own"},
   .field = field_of<&Operation::grouped>({"grouped"}, "kGrouped")},
  {.keyword = "slots", .holds = Holds::indices,
   .flag = {"slots", nullptr, "outputs go to cache rows that a slot index chooses"},
   .field = field_of<&Operation::slots>({"slots"}, "kIndexedRows")},
  {.keyword = "to_slots"},
  {.keyword = "cache_layout"},
  {.keyword = "page_table", .holds = Holds::indices,
   .flag = {"page-table", nullptr, "with --slots: a table lists the pages of each sequence"},
   .field = field_of<&Operation::page_table>({"page_table"}, "kPageTable")},
  {.keyword = "page_bounds", .holds = Holds::indices},
  {.keyword = "sequence_ids", .holds = Holds::indices},
  {.flag = {"many-tensors", nullptr, "a call has five or six tensors"},
   .field = field_of<&Operation::many_tensors>({"many"})},

  {.flag = {"shift", nullptr, "move cached keys to other positions; --dtype may then have 8 bits"},
   .field = field_of<&Operation::shift>({"shift"}, "kShift")},
  {.keyword = "by", .holds = Holds::data, .only_in_shift = true},
  {.keyword = "out_slots", .holds = Holds::indices, .only_in_shift = true},
  {.keyword = "out_dynamic_scale", .holds = Holds::data, .only_in_shift = true},

  {.keyword = "norm",
   .flag = {"norm", "SCOPE", "what a norm spans: none (default), per_head or across_heads"},
   .field = field_of<&TensorSpec::norm>({"head_norm", "token_norm"}, nullptr, kNormNames)},
  {.keyword = "norm_weight", .holds = Holds::data,
   .flag = {"weight-dtype", "TYPE", "the norm's weights (default: as the inputs)"},
   .vector = {kernel::kWeight, &Operand::norm_weight, "by", "Weight", &Gradient::norm_weight}},
  {.keyword = "norm_bias", .holds = Holds::data,
   .flag = {"bias-dtype", "TYPE", "the norm's biases (default: it has none)"},
   .vector = {kernel::kBias, &Operand::norm_bias, "plus", "Bias", &Gradient::norm_bias}},
  {.keyword = "norm_kind",
   .flag = {"norm-kind", "KIND", "rms (default), layer or l2"},
   .field = field_of<&Operation::norm_kind>({"layer", "l2"}, nullptr, kNormKindNames)},
  {.flag = {"head-weights", nullptr, "a norm per head has weights for each head"},
   .field = field_of<&Operation::head_vectors>({"head_weights"})},
  {.keyword = "norm_after",
   .flag = {"norm-after", nullptr, "the norm follows the rotation"},
   .field = field_of<&Operation::norm_after>({"after"}, "kNormAfter")},
  {.keyword = "norm_eps"},
  {.keyword = "norm_offset"},
  {.keyword = "rounding",
   .flag = {"rounding", "KIND", "once (default), or stepwise as PyTorch's plain formula"},
   .field = field_of<&Operation::rounding>({"stepwise"}, "kStepwise", kRoundingNames)},
  {.field = field_of<&Operation::backward>({"backward"}, "kBackward")},
  {.keyword = "dependent_launch"},

  {.flag = {"width", "N", "channels per access (default: the most that aligned tensors allow)"}},
};
// clang-format on

struct VectorWord : VectorField {
  std::size_t row = 0;
};

/// The vectors of the table, by their places.
inline constexpr auto kVectorWords = [] {
  std::array<VectorWord, kernel::kVectors> vectors{};
  for (std::size_t row = 0; row < std::size(kWords); ++row) {
    const VectorField& vector = kWords[row].vector;
    if (vector.member != nullptr) vectors.at(vector.place) = {vector, row};
  }
  return vectors;
}();
static_assert(std::all_of(kVectorWords.begin(), kVectorWords.end(),
                          [](const VectorWord& v) { return v.member != nullptr; }),
              "a place of kernel::Vector has no row");

/// A keyword. One that is no row of the table does not compile.
class Key {
 public:
  consteval Key(const char* keyword) : index_(find(keyword)) {}

  /// That of a row which has one.
  static constexpr Key at(std::size_t index) { return Key(index); }

  [[nodiscard]] constexpr std::size_t index() const { return index_; }
  [[nodiscard]] constexpr std::string_view text() const { return kWords[index_].keyword; }

  bool operator==(const Key&) const = default;

 private:
  constexpr explicit Key(std::size_t index) : index_(index) {}

  static constexpr std::size_t find(std::string_view keyword) {
    std::size_t index = 0;
    while (kWords[index].keyword == nullptr || kWords[index].keyword != keyword) ++index;
    return index;
  }

  std::size_t index_;
};

}  // namespace ropejit
