#pragma once

#include <vector>

#include "cli/arguments.hpp"
#include "measure/workload.hpp"

namespace ropejit::cli {

/// What the arguments of `tune` ask for: each workload, model call or kernel at each token count.
/// The small ones come first, and leave what they do not use of the budget to the large ones.
std::vector<Workload> tuning_cases(const Arguments& arguments);

}  // namespace ropejit::cli
