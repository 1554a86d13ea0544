#pragma once

#include "models/fields.hpp"

// Rows that depend on what a config says.

namespace ropejit::models {

/// Whether `config` meets each condition of an "@if". `row` has the defaults of its fields.
bool meets(const Field& config, const Json& conditions, const Json& row);

/// `row` with the keys of `changes`. Its "@names" come on top of the row's.
Json changed(Json row, const Json& changes);

/// `row` with the changes of each of its "@cases" that `config` meets, in their order.
Json with_cases(const Json& row, const Field& config);

}  // namespace ropejit::models
