#pragma once

#include <optional>
#include <string>

#include "models/families.hpp"
#include "models/fields.hpp"

// Finds a config's model type, and where it keeps its fields, when no row tells.

namespace ropejit::models {

/// The `_class_name` or `model_type`, or an empty string.
std::string stated_type(const Field& config);

/// The known type that the config's first architecture is named after, or an empty string.
std::string type_of_architecture(const Field& config, const Families& families);

/// The first of these that is known: the format that the config's keys show, its stated type, and
/// the type of its architecture. If none is, the stated type.
std::string recognised_type(const Field& config, const Families& families);

/// The key under which a wrapper keeps its language model, such as "text_config", or "".
std::string language_key(const Field& config);

/// The key of the object that holds the fields of a tower of this type, which a user has named;
/// empty if they stand at the top level. Throws if several objects could be meant.
std::string key_of_fields(const Field& config, const std::string& type, const Json& row);

/// A row with the "@parts" and "@main" of an unknown wrapper, if its main part is of a known type.
std::optional<Json> wrapper_row(const Field& config, const Families& families);

}  // namespace ropejit::models
