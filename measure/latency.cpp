#include "measure/latency.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "measure/staging.hpp"
#include "runtime/engine.hpp"

namespace ropejit {
namespace {

// Few enough that the driver's queue never fills, which would make the host wait for the GPU.
constexpr int kCallsPerRound = 300;
constexpr int kRounds = 61;

template <class Action>
double microseconds_each(const WorkStream& stream, const Action& action) {
  const Stopwatch watch;
  for (int i = 0; i < kCallsPerRound; ++i) action();
  const double elapsed = watch.milliseconds();
  stream.wait();
  return 1000.0 * elapsed / kCallsPerRound;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

}  // namespace

Latency measure_latency(const Options& options, const Workload& workload, int device) {
  if (workload.operation.backward || workload.operation.shift)
    refuse("latency is measured on forward workloads");
  Engine engine(options);
  Engine::GpuSide& side = engine.gpu_side();
  const Gpu& gpu = side.driver.gpu(device);
  const CurrentGpu current(side.driver, gpu);
  const WorkStream stream(side.driver);
  const Sample sample(workload);
  const Staging staging(stream, sample, device);
  const Call& call = staging.invocation().call;

  Latency latency;
  const Stopwatch watch;
  Runtime runtime(options);
  runtime.apply(call, stream.get());
  stream.wait();
  latency.first_call_ms = watch.milliseconds();
  latency.first_call = runtime.statistics();

  const Problem problem = staging.invocation().problem();
  const Plan plan = make_plan(problem);
  const Launcher launcher = side.tuner.launcher(problem, plan, gpu, stream.get());
  Launches launches(
      problem, plan, launcher.kernel->spec.knobs,
      {launcher.block_size, launcher.lookahead, gpu.multiprocessors, Launches::kMaxThreads});
  launches.next();
  Launch& launch = launches.current();
  std::array<void*, 1> arguments{&launch.params};
  std::vector<double> warm;
  std::vector<double> bare;
  for (int round = 0; round < kRounds; ++round) {
    warm.push_back(microseconds_each(stream, [&] { runtime.apply(call, stream.get()); }));
    bare.push_back(microseconds_each(stream, [&] {
      launcher.submit(side.driver, launcher.kernel->main, launch, arguments.data(), stream.get());
    }));
  }
  latency.warm_call_us = median(warm);
  latency.bare_launch_us = median(bare);
  return latency;
}

}  // namespace ropejit
