#pragma once

#include <cstdint>
#include <string_view>

#include "models/families.hpp"
#include "ropejit/model.hpp"

namespace ropejit::models {

enum class Unread : std::uint8_t { refused, ignored };

/// `parse_model` with these rows in the place of the built-in ones, so that tools/census can try
/// new rows. It passes `Unread::ignored` to learn which keys a class ignores.
ModelDescription describe_model(std::string_view config, const Families& families,
                                const RopeOptions& options, Unread unread = Unread::refused);

}  // namespace ropejit::models
