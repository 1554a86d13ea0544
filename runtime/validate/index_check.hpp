#pragma once

#include "runtime/cuda/driver.hpp"
#include "runtime/problem.hpp"

// Refuses index tensors that miss. templates/checks/ does the same in a kernel, in the same words.

namespace ropejit {

void check_indices_on_host(const Problem& problem);

/// `Options::check`: waits for `stream` and copies the indices to the host. Does nothing during a
/// capture.
void check_indices_on_gpu(const Driver& driver, const Problem& problem, CUstream stream);

}  // namespace ropejit
