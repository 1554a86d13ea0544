#include <cmath>

#include "base/fail.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {

bool resolve_scale(double scale, const Tensor& scale_tensor, Name owner, Arguments& arguments,
                   Task& task) {
  if (scale == 1.0 && !scale_tensor.given()) return false;
  const Name name{"scale", owner.list, owner.index};
  if (!kScaledTypes.has(task.output.dtype))
    refuse("{} is given, but only an {} output takes one", name, kScaledTypes.text());
  if (!(scale > 0.0) || !std::isnormal(static_cast<float>(scale)))
    refuse("{} is {}, but must be positive and finite", name, scale);
  task.scale = scale;
  if (!scale_tensor.given()) return false;
  const Array& array =
      arguments.read(scale_tensor, {"scale_tensor", owner.list, owner.index}, {DType::fp32});
  task.scale_tensor = array.data;
  if (array.elements == 1) return false;
  const std::int64_t heads = std::min(task.input.heads, task.output.heads);
  if (array.rank != 1 || array.elements != heads) {
    refuse("{} has shape {}, not one element or [{}], one for each head", array.name, array.shape(),
           heads);
  }
  task.scale_stride = array.stride[0];
  return true;
}

void check_dynamic_scale(Name name, bool has_given_scale, const Task& task) {
  if (!kScaledTypes.has(task.output.dtype))
    refuse("{} is given, but only an {} output takes one", name, kScaledTypes.text());
  if (has_given_scale) refuse("{} and a given scale exclude each other; give one of them", name);
  if (task.input.heads != task.output.heads)
    refuse("{} is given, but the output repeats or sums heads", name);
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
