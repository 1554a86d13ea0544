#pragma once

#include <string>

#include "tests/fake_cuda/executor_interface.h"

// Runs generated source on the CPU, under the sanitizers that this library was built with.

namespace fake_cuda {

/// A device-side assertion ends the process with this.
inline constexpr int kAssertionStatus = 71;

struct HostKernel {
  const ExecutorKernel* entry;
  bool cooperative;  ///< It shuffles or has barriers, so each thread needs a fiber.
};

/// Compiles `source` with the host compiler, or finds an earlier result. Aborts on an error.
HostKernel compile_for_host(const std::string& source, const std::string& entry_point);

/// Aborts, as a sanitizer would, where threads disagree about a shuffle or a barrier.
void execute(const HostKernel& kernel, unsigned blocks, unsigned block_size, unsigned shared_bytes,
             void** arguments);

}  // namespace fake_cuda
