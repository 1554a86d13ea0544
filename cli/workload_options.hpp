#pragma once

#include <vector>

#include "cli/arguments.hpp"
#include "measure/workload.hpp"

// How `tune`, `bench` and `source` are told the tensors of a call.

namespace ropejit::cli {

inline constexpr std::int64_t kMostTokens = std::int64_t{1} << 24;

/// Heads, batch, layout and in place.
OptionGroup tensor_options();

/// Those, and a single --tokens.
OptionGroup one_shape_options(const char* title);

/// Tensors for which the planner chooses `op`.
Workload workload_for(const Operation& op, std::vector<std::int64_t> heads);

/// Applies `tensor_options`.
void set_tensors(Workload& workload, const Arguments& arguments);

/// `workload_for` with what `one_shape_options` say.
Workload shaped_workload(const Operation& op, const std::vector<std::int64_t>& heads,
                         const Arguments& arguments);

}  // namespace ropejit::cli
