#pragma once

#include <vector>

#include "measure/workload.hpp"

namespace ropejit {

/// Workloads that vary one thing at a time, to find slow corners. A name is "group/case", and the
/// groups are head_dim, heads, window, layout, packed, dtype, table, fusion, misaligned, tokens
/// and scale. Those of 25 MB and more come forward and backward.
std::vector<Workload> sweep_workloads();

}  // namespace ropejit
