#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cli/arguments.hpp"
#include "generator/spec.hpp"

// How `source`, `precompile` and `tune` are told which kernels to work on.

namespace ropejit::cli {

/// Channels, axes and pairing. With a model they correct its config.
OptionGroup shape_options();
/// The rest of an `Operation`, or its name.
OptionGroup kernel_options();
OptionGroup knob_options();

/// The options of the three groups above, after the command's own.
std::vector<OptionGroup> with_kernel_options(std::vector<OptionGroup> groups);

/// An operation, with the knobs that its name had, if any.
struct Choice {
  Operation operation;
  std::optional<Knobs> knobs{};
};

/// Whether any option describes an operation.
bool describes_operation(const Arguments& arguments);

/// Refuses the options that describe an operation, since `source` decides those.
void refuse_description(const Arguments& arguments, std::string_view source,
                        const std::vector<std::string>& apart_from = {});

/// Refuses lists that multiply out to more than a run could finish, before anything is built.
void limit_combinations(const Arguments& arguments, std::size_t token_counts = 1);

/// Those of --kernel, or else every combination of the options' lists.
std::vector<Choice> chosen_kernels(const Arguments& arguments);

/// The options that say how results are stored.
inline constexpr std::array kOutputOptions{"out-dtype",      "slots",      "page-table",
                                           "head-scales",    "write-back", "many-tensors",
                                           "dynamic-scales", "scale-span", "hadamard"};

/// `operation` with each combination of those. The results are not validated.
std::vector<Operation> with_given_outputs(const Operation& operation, const Arguments& arguments);

/// `operation` with its norm's weights and biases in each type of --weight-dtype; none without it.
std::vector<Operation> with_given_weights(const Operation& operation, const Arguments& arguments);

/// Those of --pairing or --interleaved; empty without them.
std::vector<Pairing> given_pairings(const Arguments& arguments);
PerAxis given_split(const Arguments& arguments);
std::vector<int> given_heads_per_thread(const Arguments& arguments);
std::vector<CacheHints> given_hints(const Arguments& arguments);

/// The named knobs or else the default variants, each with what the knob options change.
std::vector<Spec> specs_of(const Choice& choice, const Arguments& arguments);

/// Adds the backward of each choice. Refuses where none has one.
void add_backwards(std::vector<Choice>& choices);

}  // namespace ropejit::cli
