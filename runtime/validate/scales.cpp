#include <cmath>

#include "base/fail.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {

void resolve_scale(const Operand& operand, std::size_t index, Arguments& arguments,
                   Problem& problem) {
  if (operand.scale == 1.0 && !operand.scale_tensor.given()) return;
  Task& task = problem.tasks[index];
  if (!kScaledTypes.has(task.output.dtype)) {
    refuse("{} is given, but only an {} output takes one", operand_name(index, "scale"),
           kScaledTypes.text());
  }
  if (!(operand.scale > 0.0) || !std::isnormal(static_cast<float>(operand.scale))) {
    refuse("{} is {}, but must be positive and finite", operand_name(index, "scale"),
           operand.scale);
  }
  task.scale = operand.scale;
  if (!operand.scale_tensor.given()) return;
  const Array& scale =
      arguments.read(operand.scale_tensor, operand_name(index, "scale_tensor"), {DType::fp32});
  task.scale_tensor = scale.data;
  if (scale.elements == 1) return;
  const std::int64_t heads = std::min(task.input.heads, task.output.heads);
  if (scale.rank != 1 || scale.elements != heads) {
    refuse("{} has shape {}, not one element or [{}], one for each head", scale.name, scale.shape(),
           heads);
  }
  task.scale_stride = scale.stride[0];
  problem.operation.head_scales = true;
}

const Array& take_dynamic_scale(const Operand& operand, std::size_t index, Arguments& arguments,
                                const Task& task) {
  const Name name = operand_name(index, "dynamic_scale");
  if (!kScaledTypes.has(task.output.dtype))
    refuse("{} is given, but only an {} output takes one", name, kScaledTypes.text());
  if (operand.scale != 1.0 || operand.scale_tensor.given())
    refuse("{} and a given scale exclude each other; give one of them", name);
  if (task.input.heads != task.output.heads)
    refuse("{} is given, but the output repeats or sums heads", name);
  return arguments.write(operand.dynamic_scale, name, {DType::fp32});
}

void resolve_sequence_scales(const Array& scales, Task& task) {
  const View& input = task.input;
  const std::int64_t groups = scales.rank == 2 ? scales.size[1] : -1;
  const bool divides =
      groups == input.heads || (groups > 0 && groups < input.heads && input.heads % groups == 0);
  if (!divides || scales.size[0] != input.batch) {
    refuse("{} has shape {}, but over sequences it is [{}, groups that divide the {} heads]",
           scales.name, scales.shape(), input.batch, input.heads);
  }
  task.found = {.data = scales.data,
                .batch = input.batch,
                .tokens = 1,
                .heads = scales.size[1],
                .batch_stride = scales.stride[0],
                .head_stride = scales.stride[1]};
  task.spec.scale_blocks = 1;
}

void resolve_scaling(const DynamicScaling& scaling, Problem& problem) {
  if (scaling == DynamicScaling{}) return;
  const auto finds_scales = [](const Task& task) { return task.spec.scale_blocks != 0; };
  if (std::ranges::none_of(problem.tasks, finds_scales))
    refuse("the span, floor or rounding of scales is set, but no tensor has a dynamic_scale");
  // Both a scale and its reciprocal are then normal numbers.
  if (!(scaling.floor >= 0x1p-126 && scaling.floor <= 0x1p126))
    refuse("the floor of scales is {}, but must be 2^-126 to 2^126", scaling.floor);
  problem.scaling = scaling;
  problem.operation.scale_span = scaling.span;
}

}  // namespace ropejit
