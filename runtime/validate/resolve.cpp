#include "runtime/validate/resolve.hpp"

#include <fmt/format.h>

#include "base/fail.hpp"
#include "ropejit/runtime.hpp"
#include "runtime/validate/steps.hpp"
#include "runtime/workspace.hpp"

namespace ropejit {
namespace {

int device_of(const Call& call) {
  if (call.tensors.empty()) refuse("tensors is empty; pass at least one");
  const int device = call.tensors[0].input.device;
  if (device < kHost) refuse("tensors[0].input has the device {}; use an ordinal or kHost", device);
  return device;
}

/// Three dimensions are [tokens, heads, head_dim], so bhsd must be meant for something else.
void check_layout(const Call& call, const Problem& problem) {
  if (call.layout != Layout::bhsd) return;
  const auto is_flat = [](const Operand& operand) {
    return operand.input.shape.size() == 3 && operand.output.shape.size() <= 3;
  };
  const std::size_t own = problem.table.kind == TableKind::matrices ? 2 : 0;
  const bool for_table =
      call.coefficients.first.shape.size() == 4 + own && problem.table.rows == problem.tokens;
  if (for_table || !std::ranges::all_of(call.tensors, is_flat)) return;
  refuse(
      "layout is 'bhsd', but a tensor [{}] may be [H, S, D] or [T, H, D]; give the first a batch, "
      "as in x[None], or the second the layout 'thd' (in C++ bshd)",
      fmt::join(call.tensors[0].input.shape, ", "));
}

void resolve_rotation(const Call& call, Arguments& arguments, Problem& problem) {
  problem.operation.conjugate = call.conjugate;
  if (!problem.operation.backward) problem.operation.rounding = call.rounding;
  resolve_coefficients(call, arguments, problem);
  resolve_positions(call, arguments, problem);
  check_layout(call, problem);
  problem.unseen_indices = has_unseen_indices(problem);
  problem.dependent_launch = call.dependent_launch;
}

}  // namespace

const Array& take_workspace(const Tensor& workspace, std::int64_t needed, Arguments& arguments) {
  const Array& array = arguments.write(workspace, named("workspace"), {DType::fp32});
  if (array.elements < needed || !array.dense() ||
      reinterpret_cast<std::uintptr_t>(array.data) % 16 != 0) {
    refuse("workspace has shape {}, but must be dense, aligned to 16 bytes and hold {} elements",
           array.shape(), needed);
  }
  return array;
}

Problem resolve(const Call& call) {
  Problem problem;
  problem.device = device_of(call);
  Arguments arguments(problem.device);
  resolve_operands(call, arguments, problem);
  resolve_rotation(call, arguments, problem);
  check_arrays(arguments.arrays());
  check_visible_positions(problem);
  return problem;
}

Problem resolve_backward(const Call& forward, const Gradients& gradients, const Tensor& workspace) {
  Problem problem;
  problem.device = device_of(forward);
  Arguments arguments(problem.device);
  resolve_gradients(forward, gradients, arguments, problem);
  resolve_rotation(forward, arguments, problem);
  problem.operation.conjugate = !forward.conjugate && !only_normalises(forward);
  for (Task& task : problem.tasks) {
    task.spec.channels = task.spec.channels.reversed();
    task.spec.hadamard = reversed(task.spec.hadamard);
  }
  if (const std::int64_t needed = workspace_floats(problem); needed != 0 && problem.device != kHost)
    problem.workspace = take_workspace(workspace, needed, arguments).data;
  check_arrays(arguments.arrays());
  check_visible_positions(problem);
  return problem;
}

void validate_overlap(const Call& call) {
  Problem problem;
  Arguments arguments(device_of(call));
  resolve_operands(call, arguments, problem);
  resolve_rotation(call, arguments, problem);
  check_arrays(arguments.arrays());
}

std::size_t workspace_size(const Call& forward) {
  // Each input stands in for its own gradients, which have its shape.
  Gradients gradients;
  for (const Operand& operand : forward.tensors) {
    Gradient& gradient = gradients.emplace_back() = {operand.input, operand.input};
    if (forward.norm.scope == NormScope::none || !operand.normalise.value_or(operand.rotate))
      continue;
    gradient.norm_weight = operand.norm_weight;
    gradient.norm_bias = operand.norm_bias;
  }
  Problem problem;
  Arguments arguments(device_of(forward));
  resolve_gradients(forward, gradients, arguments, problem);
  return static_cast<std::size_t>(workspace_floats(problem));
}

}  // namespace ropejit
