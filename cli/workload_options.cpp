#include "cli/workload_options.hpp"

#include <algorithm>

#include "cli/spelling.hpp"
#include "generator/name.hpp"

namespace ropejit::cli {

OptionGroup tensor_options() {
  return {"Tensors",
          {{"heads", "LIST", "of each tensor (default: the workload's or model's, else 32,8)"},
           {"batch", "N", "samples (default: the workload's, else 1)"},
           {"layout", "ORDER", "in memory: bshd (default), bhsd or sbhd"},
           {"in-place", nullptr, "outputs overwrite the inputs"}}};
}

OptionGroup one_shape_options(const char* title) {
  std::vector<Option> options = tensor_options().options;
  options.insert(options.begin(), {"tokens", "N", "of a sample (default: 4096)"});
  return {title, options};
}

Workload workload_for(const Operation& op, std::vector<std::int64_t> heads) {
  if (heads.empty()) heads = {32, op.per_head ? 32 : 8};
  const int least = std::max(distinct_tensors(op), op.many_tensors ? kernel::kUsualPlaces + 1 : 1);
  heads.resize(std::max<std::size_t>(heads.size(), least), heads.back());
  return {.name = name_of(op),
          .operation = op,
          .heads = heads,
          .fan = op.head_map == HeadMap::same ? 1 : 4,
          .fused = op.grouped,
          .shift = op.width < widest_access(op) ? op.width : 0};
}

void set_tensors(Workload& workload, const Arguments& arguments) {
  if (arguments.has("heads")) workload.heads = arguments.integers("heads", 1, 1024);
  workload.batch = arguments.integer("batch", 1, 65536).value_or(workload.batch);
  workload.in_place = workload.in_place || arguments.has("in-place");
  if (const auto layout = arguments.text("layout")) {
    workload.layout = read_choice<Layout>("layout", *layout, kLayoutNames);
  }
  if (workload.heads.size() > kMaxTensors) {
    misuse("--heads lists {} tensors, but a call has {} at most", workload.heads.size(),
           kMaxTensors);
  }
}

Workload shaped_workload(const Operation& op, const std::vector<std::int64_t>& heads,
                         const Arguments& arguments) {
  Workload workload = workload_for(op, heads);
  workload.tokens = arguments.integer("tokens", 1, kMostTokens).value_or(4096);
  set_tensors(workload, arguments);
  return workload;
}

}  // namespace ropejit::cli
