#pragma once

#include "python/native/keywords.hpp"
#include "python/native/pytorch.hpp"

namespace ropejit::python {

/// For each of `tensors`: itself in place, its entry of `out`, or a new tensor.
nb::tuple choose_outputs(const PyTorch& torch, const nb::tuple& tensors, const Keywords& keywords);

}  // namespace ropejit::python
