#pragma once

#include <cstdint>

#include "ropejit/model.hpp"

namespace ropejit::models {

/// Throws `Error` unless `rope` fits a `Call` and has finite frequencies at every length.
void validate(const RopeDescription& rope);

/// Its first two steps, for a reader that computes with these numbers before it has the rest.
void validate_head_dim(std::int64_t head_dim);
void validate_window(const RopeDescription& rope);

}  // namespace ropejit::models
