#pragma once

#include "request/request.hpp"
#include "ropejit/call.hpp"
#include "ropejit/shift.hpp"

namespace ropejit {

/// The `Call` that a request means, with its defaults. It refuses only what a `Call` cannot
/// express; the runtime checks the rest. The list `outputs` has one tensor for each of `tensors`.
Call translate(const Request& request, Request::Value tensors, Request::Value outputs);

/// The same for a shift of the list `keys`, whose outputs are the request's `out`.
Shift translate_shift(const Request& request, Request::Value keys);

/// The arguments of `Runtime::backward`.
struct Backward {
  Call forward;
  Gradients gradients{};
  Tensor workspace{};
};

/// The backward of a request, with a list of gradients for the outputs and one for `tensors`. Those
/// of weights and biases, and the workspace, are left to the caller.
Backward translate_backward(const Request& request, Request::Value tensors,
                            Request::Value output_gradients, Request::Value input_gradients);

}  // namespace ropejit
