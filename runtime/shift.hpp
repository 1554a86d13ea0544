#pragma once

#include "runtime/engine.hpp"

namespace ropejit {

/// What `Runtime::shift` does.
void run_shift(Engine& engine, const Shift& shift, const Tensor& workspace, Stream stream);

}  // namespace ropejit
