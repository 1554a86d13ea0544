#pragma once

#include <functional>
#include <string>

#include "measure/workload.hpp"
#include "runtime/plan/plan.hpp"

namespace ropejit::cli {

/// A whole CUDA program: the kernel that `choose` picks for the workload's plan, a function that
/// launches it on that shape, and a `main` that checks samples of the result against fp64.
std::string program_for(const Workload& workload, const std::function<Spec(const Plan&)>& choose);

}  // namespace ropejit::cli
