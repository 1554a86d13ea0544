#pragma once

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.hpp"
#include "runtime/problem.hpp"

// In the backward of a norm each block sums the weight's gradient over its own tokens into one row
// of the workspace, and a second kernel adds the rows in a fixed order.

namespace ropejit {

/// Elements of a task's norm weight.
inline std::int64_t weight_length(const Problem& problem, const Task& task) {
  const bool across = problem.norm.scope == NormScope::across_heads;
  return problem.operation.head_dim * (across ? task.input.heads : 1);
}

/// Floats from one row to the next.
inline std::int64_t workspace_pitch(const Problem& problem, const Task& task) {
  return round_up(weight_length(problem, task), 4);
}

/// The most blocks that may work on one task: enough to fill a GPU, within 32 MiB of rows.
inline std::int64_t workspace_rows(const Problem& problem, const Task& task) {
  const std::int64_t pitch = std::max<std::int64_t>(workspace_pitch(problem, task), 1);
  const std::int64_t most = std::clamp<std::int64_t>((std::int64_t{1} << 23) / pitch, 1, 2048);
  const bool across = problem.norm.scope == NormScope::across_heads;
  return std::min(most, problem.batch * problem.tokens * (across ? 1 : task.input.heads));
}

inline std::int64_t workspace_floats(const Problem& problem) {
  std::int64_t floats = 0;
  for (const Task& task : problem.tasks) {
    if (task.has_weight_gradient) {
      floats += workspace_rows(problem, task) * workspace_pitch(problem, task);
    }
  }
  return floats;
}

}  // namespace ropejit
