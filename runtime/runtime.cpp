#include "ropejit/runtime.hpp"

#include <atomic>

#include "base/fail.hpp"
#include "runtime/host/reference.hpp"
#include "runtime/validate/resolve.hpp"

namespace ropejit {

class Engine {
 public:
  void run(const Problem& problem) {
    if (problem.device != kHost) fail(ErrorCode::unavailable, "this build runs on the host only");
    run_on_host(problem);
    ++host_calls;
  }
  std::atomic<std::uint64_t> host_calls = 0;
};

Runtime::Runtime(const Options&) : engine_(std::make_unique<Engine>()) {}

Runtime::~Runtime() = default;

void Runtime::apply(const Call& call, Stream) { engine_->run(resolve(call)); }

void Runtime::backward(const Call& forward, const Gradients& gradients, const Tensor& workspace,
                       Stream) {
  engine_->run(resolve_backward(forward, gradients, workspace));
}

Statistics Runtime::statistics() const { return {.host_calls = engine_->host_calls}; }

const char* version() { return ROPEJIT_VERSION; }

}  // namespace ropejit
