#pragma once

#include "measure/workload.hpp"
#include "ropejit/runtime.hpp"

namespace ropejit {

struct Latency {
  double first_call_ms = 0.0;  ///< Of a new `Runtime`, with a context made, until the GPU is done.
  Statistics first_call;       ///< Says whether that compiled and tuned, or hit the cache.
  double warm_call_us = 0.0;   ///< Host time of `Runtime::apply`.
  double bare_launch_us =
      0.0;  ///< Host time of the driver's launch of the same kernel and parameters.
};

/// The first call is a cold one only if nothing in this process has compiled or launched yet.
Latency measure_latency(const Options& options, const Workload& workload, int device = 0);

}  // namespace ropejit
