#pragma once

#include <array>
#include <string_view>

#include "models/fields.hpp"
#include "ropejit/model.hpp"

namespace ropejit::models {

/// In the order of `Ladder`.
inline constexpr std::array<std::string_view, 3> kLadderNames = {"shared", "per_axis", "dealt"};

/// Reads and validates one RoPE, without its names and dtype. `parameters` are the config's
/// rope_scaling or rope_parameters for this layer type, and `scaling` is the object of
/// `RopeOptions::scaling`.
RopeDescription read_rope(const Fields& fields, const Field& parameters, const Field& scaling,
                          const RopeOptions& options);

/// Whether the input's channel 2j pairs with 2j + 1.
inline bool reads_interleaved(Pairing pairing) {
  return pairing == Pairing::interleaved || pairing == Pairing::interleaved_to_half;
}

}  // namespace ropejit::models
