#pragma once

#include "runtime/cuda/driver.hpp"
#include "runtime/problem.hpp"

namespace ropejit {

/// Refuses plain host memory that is called a GPU's, which the kernel would fault on. It asks the
/// driver about each tensor, so it is for the first call of a kind. It does nothing where the GPU
/// can read all memory, or during a capture, whose allocations the driver may not know yet.
void check_memory(const Driver& driver, const Gpu& gpu, const Problem& problem, CUstream stream);

}  // namespace ropejit
