#include "ropejit/runtime.hpp"

#include "runtime/engine.hpp"
#include "runtime/validate/resolve.hpp"

namespace ropejit {

Runtime::Runtime(const Options& options) : engine_(std::make_unique<Engine>(options)) {}

Runtime::~Runtime() = default;

void Runtime::apply(const Call& call, Stream stream) { engine_->run(resolve(call), stream); }

void Runtime::backward(const Call& forward, const Gradients& gradients, const Tensor& workspace,
                       Stream stream) {
  engine_->run(resolve_backward(forward, gradients, workspace), stream);
}

Statistics Runtime::statistics() const { return engine_->statistics(); }

const char* version() { return ROPEJIT_VERSION; }

}  // namespace ropejit
