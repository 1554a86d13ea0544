#pragma once

#include "models/fields.hpp"
#include "ropejit/model.hpp"

namespace ropejit::models {

/// Sets `qk_norm`.
void read_norm(RopeDescription& rope, const Fields& fields);

}  // namespace ropejit::models
