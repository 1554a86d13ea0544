#pragma once

#include <array>
#include <string_view>

#include "models/fields.hpp"
#include "ropejit/model.hpp"

namespace ropejit::models {

/// In the order of `Scaling::Kind`.
inline constexpr std::array<std::string_view, 7> kScalingNames = {
    "none", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"};

/// The scaling that a config's `parameters` (its rope_scaling or rope_parameters) ask for.
Scaling read_scaling(const Field& parameters, const Fields& fields);

/// The scaling of `RopeOptions::scaling`. Lengths that it leaves out come from the config.
Scaling parse_scaling(std::string_view text, const Fields& fields);

}  // namespace ropejit::models
