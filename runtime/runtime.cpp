#include "ropejit/runtime.hpp"

#include "base/fail.hpp"
#include "generator/name.hpp"
#include "runtime/engine.hpp"
#include "runtime/load/stock.hpp"
#include "runtime/validate/resolve.hpp"

namespace ropejit {
namespace {

std::string kernel_of(const Problem& problem) {
  if (!has_work(problem)) refuse("this call has nothing to compute, so it needs no kernel");
  return name_of(make_plan(problem).operation);
}

}  // namespace

Runtime::Runtime(const Options& options) : engine_(std::make_unique<Engine>(options)) {}

Runtime::~Runtime() = default;

void Runtime::apply(const Call& call, Stream stream) { engine_->run(resolve(call), stream); }

void Runtime::backward(const Call& forward, const Gradients& gradients, const Tensor& workspace,
                       Stream stream) {
  engine_->run(resolve_backward(forward, gradients, workspace), stream);
}

void Runtime::precompile(std::string_view kernel, int arch) {
  if (arch < kOldestArch || arch > kLargestArch)
    refuse("arch is {}, but must be {} or later, as 90 for sm_90", arch, kOldestArch);
  std::vector<Spec> specs = default_variants(parse_operation(kernel));
  for (const Spec& spec : tuned_variants({std::string(kernel)}, engine_->cache().searched()))
    specs.push_back(spec);
  Builder& builder = engine_->builder();
  for (const Spec& spec : specs) {
    if (!builder.find(spec, arch)) engine_->cache().store(builder.compile(spec, arch));
  }
}

Statistics Runtime::statistics() const { return engine_->statistics(); }

std::string kernel_name(const Call& call) { return kernel_of(resolve(call)); }

std::string kernel_name(const Call& forward, const Gradients& gradients, const Tensor& workspace) {
  return kernel_of(resolve_backward(forward, gradients, workspace));
}

const char* version() { return ROPEJIT_VERSION; }

}  // namespace ropejit
