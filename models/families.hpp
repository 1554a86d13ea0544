#pragma once

#include <string>

#include "models/config_text.hpp"

namespace ropejit::models {

/// The row of families.jsonc with this name, completed from the rows that it is like; or null.
const Json* find_family(const std::string& name);

/// The same for a name from a config or a user, to whom the dotted rows do not exist.
const Json* find_model_type(const std::string& name);

}  // namespace ropejit::models
