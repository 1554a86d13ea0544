#pragma once

#include "python/native/keywords.hpp"
#include "python/native/pytorch.hpp"
#include "ropejit/call.hpp"

namespace ropejit::python {

/// The engine's `Call` for `rope_jit.apply`. It refuses only what a `Call` cannot express; the
/// engine checks the rest. `outputs` holds one tensor for each of `tensors`.
Call translate(const PyTorch& torch, Access access, const nb::tuple& tensors,
               const nb::tuple& outputs, const Keywords& keywords);

}  // namespace ropejit::python
