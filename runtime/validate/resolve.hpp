#pragma once

#include "runtime/problem.hpp"

namespace ropejit {

/// Checks everything that the host can see and brings the call into normal form. Throws `Error`.
Problem resolve(const Call& call);

/// The same for the backward of `forward`.
Problem resolve_backward(const Call& forward, const Gradients& gradients, const Tensor& workspace);

/// Throws what `resolve` would for shapes, dtypes, options and overlaps. It follows no pointer.
void validate_overlap(const Call& call);

}  // namespace ropejit
