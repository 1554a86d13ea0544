#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "models/fields.hpp"
#include "ropejit/model.hpp"

namespace ropejit::models {

/// In the order of `Scaling::Kind`.
inline constexpr std::array<std::string_view, 7> kScalingNames = {
    "none", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"};

inline std::string_view name_of(Scaling::Kind kind) {
  return kScalingNames.at(static_cast<std::size_t>(kind));
}

/// The keys that each of them reads, for messages.
inline constexpr std::array<std::string_view, kScalingNames.size()> kScalingKeys = {
    "no parameters",
    "factor",
    "factor and max_position_embeddings",
    ("factor, original_max_position_embeddings, beta_fast, beta_slow, truncate, attention_factor, "
     "and mscale together with mscale_all_dim"),
    "factor, low_freq_factor, high_freq_factor and original_max_position_embeddings",
    ("short_factor, long_factor, original_max_position_embeddings, and for its scale the first of "
     "short_mscale and long_mscale, attention_factor, factor, or max_position_embeddings"),
    "factor and partial_rotary_factor"};

/// The field that names the scaling.
Field scaling_type(const Field& parameters);

/// One of `kScalingNames` for what configs and engines call it; any other name as it is.
std::string usual_scaling_name(const std::string& name);

/// The scaling that a config's `parameters` (its rope_scaling or rope_parameters) ask for.
Scaling read_scaling(const Field& parameters, const Fields& fields);

/// The object that `RopeOptions::scaling` stands for; null where that is empty.
Json parse_scaling(std::string_view text);

/// The scaling of that object. Lengths that it leaves out come from the config.
Scaling read_given_scaling(const Field& parameters, const Fields& fields);

}  // namespace ropejit::models
