#include "cli/tuning_cases.hpp"

#include <algorithm>
#include <utility>

#include "cli/kernel_options.hpp"
#include "cli/model_options.hpp"
#include "cli/spelling.hpp"
#include "cli/workload_options.hpp"
#include "generator/name.hpp"

namespace ropejit::cli {
namespace {

constexpr const char* kUsualTokens = "1..16384";

/// A range doubles, which visits each size that has a tuning record of its own.
std::vector<std::int64_t> token_counts(const std::vector<std::string>& items) {
  std::vector<std::int64_t> counts;
  for (const std::string& item : items) {
    const std::size_t dots = item.find("..");
    const std::int64_t first = read_integer("tokens", item.substr(0, dots), 1, kMostTokens);
    const std::int64_t last =
        dots == std::string::npos
            ? first
            : read_integer("tokens", item.substr(dots + 2), first, kMostTokens);
    for (std::int64_t count = first; count < last; count *= 2) counts.push_back(count);
    counts.push_back(last);
  }
  std::sort(counts.begin(), counts.end());
  counts.erase(std::unique(counts.begin(), counts.end()), counts.end());
  return counts;
}

std::vector<Workload> tuning_subjects(const Arguments& arguments) {
  arguments.allow_one_of({"model", "kernel"});
  std::vector<Workload> subjects;
  std::vector<ModelCall> calls = chosen_model_calls(arguments);
  std::ranges::stable_sort(calls, {}, &ModelCall::likelihood);
  subjects.reserve(calls.size());
  for (const ModelCall& call : calls) subjects.push_back(workload_for(call.operation, call.heads));
  for (const std::string& name : arguments.operands()) {
    if (arguments.has("model") || arguments.has("kernel")) {
      misuse("'{}' names a workload, which goes with neither --model nor --kernel", name);
    }
    refuse_description(arguments, "a workload");
    subjects.push_back(as_usage([&] { return workload_named(name); }));
  }
  if (!subjects.empty()) return subjects;
  if (!arguments.has("kernel") && !describes_operation(arguments)) {
    misuse("name a workload, --model, --kernel, or options such as --head-dim");
  }
  for (const Choice& choice : chosen_kernels(arguments)) {
    subjects.push_back(workload_for(choice.operation, {}));
  }
  return subjects;
}

/// Each backward comes right after its forward.
std::vector<Workload> with_backwards(const std::vector<Workload>& forwards) {
  std::vector<Workload> subjects;
  for (Workload workload : forwards) {
    subjects.push_back(workload);
    const std::optional<Operation> op = backward_of(workload.operation);
    if (!op) continue;
    workload.name += "/backward";
    workload.heads = output_heads(workload);
    std::swap(workload.fused, workload.fused_outputs);
    workload.operation = *op;
    workload.in_place = false;
    subjects.push_back(workload);
  }
  return subjects;
}

}  // namespace

std::vector<Workload> tuning_cases(const Arguments& arguments) {
  const bool own_tokens = !arguments.has("tokens") && !arguments.operands().empty();
  const std::vector<std::int64_t> counts = token_counts(
      arguments.has("tokens") ? arguments.list("tokens") : std::vector<std::string>{kUsualTokens});
  limit_combinations(arguments, own_tokens ? 1 : counts.size());
  std::vector<Workload> subjects = tuning_subjects(arguments);
  for (Workload& subject : subjects) set_tensors(subject, arguments);
  if (arguments.has("backward")) subjects = with_backwards(subjects);
  if (own_tokens) return subjects;

  std::vector<Workload> cases;
  for (Workload workload : subjects) {
    for (const std::int64_t tokens : counts) {
      workload.tokens = tokens;
      workload.grid.clear();
      workload.token_offset = 0;
      cases.push_back(workload);
    }
  }
  return cases;
}

}  // namespace ropejit::cli
