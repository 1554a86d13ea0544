#pragma once

#include <cstdint>
#include <vector>

#include "generator/spec.hpp"
#include "ropejit/model.hpp"

namespace ropejit::cli {

/// Under `autocast` the weights are fp32, and the model's dtype is autocast's.
enum class PatchMode : std::uint8_t { plain, autocast, exact };

/// What `patch` runs in the forward of this RoPE's family, by the "@kernels" of its row. It is
/// empty where the row does not say.
std::vector<Operation> recorded_operations(const RopeDescription& rope, DType dtype,
                                           PatchMode mode);

/// What may run in the place of one of those: under `exact=True`, where a norm is hooked or
/// sharded, or where another release of the model's library lays its table out otherwise.
std::vector<Operation> alternatives_to(const Operation& operation, const RopeDescription& rope);

}  // namespace ropejit::cli
