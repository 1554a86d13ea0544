#include "runtime/launch/launcher.hpp"

#include <algorithm>
#include <array>

#include "runtime/cuda/kernel_chain.hpp"
#include "runtime/plan/walk.hpp"

namespace ropejit {
namespace {

std::int64_t resident_blocks(const Driver& driver, const Gpu& gpu, CUkernel kernel,
                             Launch& launch) {
  CUfunction function = nullptr;
  int per_multiprocessor = 0;
  driver.check(driver.kernel_function(&function, kernel), "load a kernel");
  // Kernels for sm_75 park no weights, and nothing else needs more.
  if (gpu.arch == 75) launch.shared_bytes = std::min(launch.shared_bytes, kPlainSharedBytes);
  if (launch.shared_bytes > kPlainSharedBytes) {
    // Always the same limit, or threads would lower each other's.
    driver.check(driver.set_function_attribute(
                     function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kMostSharedBytes),
                 "give a kernel more shared memory");
  }
  driver.check(driver.occupancy(&per_multiprocessor, function, static_cast<int>(launch.block_size),
                                launch.shared_bytes),
               "find a kernel's occupancy");
  return std::int64_t{per_multiprocessor} * gpu.multiprocessors;
}

/// The usual distance suits an H100. Memory that delivers more to each multiprocessor needs more
/// in flight. A walk measures its distance in jobs, and so follows by itself.
int scaled_lookahead(int lookahead, const Gpu& gpu, const Plan& plan) {
  constexpr double kUsualBytesPerSecond = 25.4e9;
  if (plan.operation.backward) return lookahead;
  const double pace = gpu.bytes_per_second / (kUsualBytesPerSecond * gpu.multiprocessors);
  return static_cast<int>(lookahead * std::clamp(pace, 1.0, 1.5));
}

CUlaunchConfig launch_config(const Launch& launch, CUstream stream) {
  return {.gridDimX = launch.blocks + launch.params.check_blocks,
          .gridDimY = 1,
          .gridDimZ = 1,
          .blockDimX = launch.block_size,
          .blockDimY = 1,
          .blockDimZ = 1,
          .sharedMemBytes = launch.shared_bytes,
          .hStream = stream,
          .attrs = nullptr,
          .numAttrs = 0};
}

/// Calls `take(function, launch, arguments)` for each launch of the problem, and counts them.
template <class Take>
int for_each_launch(const Launcher& launcher, const Driver& driver, const Gpu& gpu,
                    const Problem& problem, const Plan& plan, std::int64_t max_threads,
                    const Take& take) {
  const Kernel& kernel = *launcher.kernel;
  const int lookahead = scaled_lookahead(launcher.lookahead, gpu, plan);
  Launches launches(problem, plan, kernel.spec.knobs,
                    {launcher.block_size, lookahead, gpu.multiprocessors, max_threads});
  Launch& launch = launches.current();
  const bool last_triggers = kernel.early_trigger && launcher.dependent_launch;
  launch.walk.early_trigger = last_triggers ? 1 : 0;
  if (schedule_of(plan.operation).walks)
    launches.share_out(resident_blocks(driver, gpu, kernel.main, launch));
  // The driver takes as many of these as the kernel has parameters.
  std::array<void*, 2> arguments{&launch.params, &launch.walk};
  int count = 0;
  for (; launches.next(); ++count) {
    // A launch of our own is sure to wait, and lets nothing in before it has.
    launch.params.early_trigger = last_triggers || launches.is_followed() ? 1 : 0;
    take(kernel.main, launch, arguments.data());
  }
  if (!launches.next_totals()) return count;
  take(kernel.totals, launch, &arguments[1]);
  return count + 1;
}

}  // namespace

int Launcher::run(const Driver& driver, const Gpu& gpu, const Problem& problem, const Plan& plan,
                  CUstream stream, std::int64_t max_threads) const {
  return for_each_launch(*this, driver, gpu, problem, plan, max_threads,
                         [&](CUkernel function, const Launch& launch, void** arguments) {
                           submit(driver, function, launch, arguments, stream);
                         });
}

void Launcher::add_to(KernelChain& chain, const Driver& driver, const Gpu& gpu,
                      const Problem& problem, const Plan& plan) const {
  const auto add = [&](CUkernel function, const Launch& launch, void** arguments) {
    chain.add(function, launch_config(launch, nullptr), arguments,
              dependent_launch && kernel->overlap == Overlap::anywhere);
  };
  for_each_launch(*this, driver, gpu, problem, plan, Launches::kMaxThreads, add);
}

void Launcher::submit(const Driver& driver, CUkernel function, const Launch& launch,
                      void** arguments, CUstream stream) const {
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attribute.value.programmaticStreamSerializationAllowed = 1;
  const bool allowed =
      kernel->overlap == Overlap::anywhere ||
      (kernel->overlap == Overlap::outside_graphs && !driver.may_be_capturing(stream));
  CUlaunchConfig config = launch_config(launch, stream);
  config.attrs = &attribute;
  config.numAttrs = dependent_launch && allowed ? 1 : 0;
  driver.check(driver.launch(&config, reinterpret_cast<CUfunction>(function), arguments, nullptr),
               "launch the kernel");
}

}  // namespace ropejit
