#pragma once

#include <string_view>

#include "models/config_text.hpp"
#include "ropejit/model.hpp"

// Whether a key that was not read would have changed a description.

namespace ropejit::models {

/// Whether `rope` already is what this key and value say.
bool agrees(std::string_view key, const Json& value, const RopeDescription& rope);

/// Whether the key is a parameter of another scaling than that of `rope`. Files keep such keys when
/// someone changes their rope_type, and every library ignores them.
bool is_left_over(std::string_view key, const RopeDescription& rope);

}  // namespace ropejit::models
