#include <exception>
#include <string>

#include "base/fail.hpp"
#include "capi/values.hpp"
#include "ropejit/runtime.hpp"

struct RopejitRuntime {
  ropejit::Runtime runtime;
};

namespace ropejit::capi {
namespace {

constexpr std::int32_t status_of(ErrorCode code) { return static_cast<std::int32_t>(code) + 1; }
static_assert(status_of(ErrorCode::invalid_argument) == ROPEJIT_INVALID_ARGUMENT &&
              status_of(ErrorCode::io_failed) == ROPEJIT_IO_FAILED);

// The exception owns the message, so keeping it cannot fail for lack of memory.
thread_local std::exception_ptr last_failure;
thread_local const char* last_message = "";

template <class Action>
std::int32_t guarded(const Action& action) noexcept {
  try {
    action();
    return ROPEJIT_OK;
  } catch (const std::exception& failure) {
    last_failure = std::current_exception();
    last_message = failure.what();
    const auto* const error = dynamic_cast<const Error*>(&failure);
    return error != nullptr ? status_of(error->code()) : ROPEJIT_FAILED;
  }
}

template <class T>
T* not_null(T* pointer, const char* name) {
  if (pointer == nullptr) refuse("{} is null", name);
  return pointer;
}

}  // namespace
}  // namespace ropejit::capi

using namespace ropejit::capi;

int32_t ropejit_create(const char* cache_dir, RopejitRuntime** runtime) {
  return guarded([&] {
    *not_null(runtime, "runtime") = nullptr;
    ropejit::Options options = ropejit::Options::from_environment();
    if (cache_dir != nullptr) options.cache_dir = cache_dir;
    *runtime = new RopejitRuntime{ropejit::Runtime(options)};
  });
}

void ropejit_destroy(RopejitRuntime* runtime) { delete runtime; }

int32_t ropejit_key(const char* name) {
  int32_t key = -1;
  guarded([&] { key = static_cast<int32_t>(option_named(not_null(name, "name")).index()); });
  return key;
}

int32_t ropejit_apply(RopejitRuntime* runtime, const RopejitCall* call, void* stream) {
  return guarded([&] {
    not_null(runtime, "runtime")
        ->runtime.apply(call_of(*not_null(call, "call")), static_cast<ropejit::Stream>(stream));
  });
}

int32_t ropejit_backward(RopejitRuntime* runtime, const RopejitCall* forward,
                         const RopejitGradients* gradients, void* stream) {
  return guarded([&] {
    const ropejit::Backward backward =
        backward_of(*not_null(forward, "forward"), *not_null(gradients, "gradients"));
    not_null(runtime, "runtime")
        ->runtime.backward(backward.forward, backward.gradients, backward.workspace,
                           static_cast<ropejit::Stream>(stream));
  });
}

int32_t ropejit_shift(RopejitRuntime* runtime, const RopejitCall* call, const DLTensor* workspace,
                      void* stream) {
  return guarded([&] {
    not_null(runtime, "runtime")
        ->runtime.shift(shift_of(*not_null(call, "call")), workspace_of(workspace),
                        static_cast<ropejit::Stream>(stream));
  });
}

int32_t ropejit_workspace_size(const RopejitCall* call, size_t* elements) {
  return guarded([&] {
    *not_null(elements, "elements") = is_shift(*not_null(call, "call"))
                                          ? ropejit::workspace_size(shift_of(*call))
                                          : ropejit::workspace_size(without_outputs(*call));
  });
}

int32_t ropejit_kernel_name(const RopejitCall* call, const RopejitGradients* gradients,
                            const char** name) {
  return guarded([&] {
    thread_local std::string kept;
    if (gradients == nullptr) {
      kept = is_shift(*not_null(call, "call")) ? ropejit::kernel_name(shift_of(*call))
                                               : ropejit::kernel_name(call_of(*call));
    } else {
      const ropejit::Backward backward = backward_of(*not_null(call, "call"), *gradients);
      kept = ropejit::kernel_name(backward.forward, backward.gradients, backward.workspace);
    }
    *not_null(name, "name") = kept.c_str();
  });
}

int32_t ropejit_precompile(RopejitRuntime* runtime, const char* kernel, int32_t arch) {
  return guarded(
      [&] { not_null(runtime, "runtime")->runtime.precompile(not_null(kernel, "kernel"), arch); });
}

const char* ropejit_last_error() { return last_message; }
