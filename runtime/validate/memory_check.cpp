#include "runtime/validate/memory_check.hpp"

#include "base/fail.hpp"

namespace ropejit {

void check_memory(const Driver& driver, const Gpu& gpu, const Problem& problem, CUstream stream) {
  if (gpu.reads_host_memory || driver.may_be_capturing(stream)) return;
  const auto check = [&](const char* data, std::string_view name) {
    unsigned type = 0;
    if (data == nullptr ||
        driver.pointer_attribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                 reinterpret_cast<CUdeviceptr>(data)) != CUDA_ERROR_INVALID_VALUE) {
      return;
    }
    refuse(
        "{} has device {}, but CUDA does not know its address; for memory on the CPU, set the "
        "device to kHost, or in C to kDLCPU",
        name, gpu.ordinal);
  };
  const auto check_indices = [&](const IndexView& view, std::string_view name) {
    if (view.samples != 0 && view.items != 0) check(view.data, name);
  };
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    const Task& task = problem.tasks[i];
    if (task.rows() == 0 || task.input.heads == 0) continue;
    const auto part = [&](const char* what) { return fmt::format("{} of tensors[{}]", what, i); };
    check(task.input.data, part("the input"));
    check(task.saved.data, part("the input"));
    if (task.output.batch * task.output.tokens != 0) check(task.output.data, part("the output"));
    for (const char* vector : task.vectors) check(vector, part("the weight or bias"));
    for (const char* totals : task.totals.data) check(totals, part("a gradient"));
    check(task.scale_tensor, part("the scale"));
    check(task.found.data, part("the dynamic scale"));
    check(task.input_scales.data, part("the dynamic scale"));
  }
  for (const TablePlane& plane : {problem.table.first, problem.table.second})
    check(plane.data, problem.table.name);
  if (!problem.placement.indices_on_host)
    check_indices(problem.placement.indices, "the tensor of positions");
  check_indices(problem.placement.offsets, "the tensor of offsets");
  for (const IndexView& view : {problem.slots, problem.sources}) check_indices(view, "slots");
  for (const IndexView& view : {problem.pages.table, problem.pages.bounds, problem.pages.sequences})
    check_indices(view, "a tensor of pages");
  check(problem.workspace, "workspace");
}

}  // namespace ropejit
