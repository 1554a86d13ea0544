#pragma once

#include <vector>

#include "cli/arguments.hpp"
#include "measure/workload.hpp"

namespace ropejit::cli {

/// What the arguments of `tune` ask for: each workload, model call or kernel at each token count.
/// All sizes of one call come before the next, and a model's likeliest calls come first.
std::vector<Workload> tuning_cases(const Arguments& arguments);

}  // namespace ropejit::cli
