#include "runtime/launcher.hpp"

#include <array>

namespace ropejit {
namespace {

std::int64_t resident_blocks(const Driver& driver, const Gpu& gpu, CUkernel kernel,
                             const Launch& launch) {
  CUfunction function = nullptr;
  int per_multiprocessor = 0;
  driver.check(driver.kernel_function(&function, kernel), "load a kernel");
  driver.check(driver.occupancy(&per_multiprocessor, function, static_cast<int>(launch.block_size),
                                launch.shared_bytes),
               "find a kernel's occupancy");
  return std::int64_t{per_multiprocessor} * gpu.multiprocessors;
}

}  // namespace

int Launcher::run(const Driver& driver, const Gpu& gpu, const Problem& problem, const Plan& plan,
                  CUstream stream, std::int64_t max_threads) const {
  Launches launches(problem, plan, kernel->spec.knobs, block_size, gpu.multiprocessors,
                    max_threads);
  Launch& launch = launches.current();
  if (plan.operation.norm_backward)
    launches.share_out(resident_blocks(driver, gpu, kernel->main, launch));
  // The driver takes as many of these as the kernel has parameters.
  std::array<void*, 3> arguments{&launch.params, &launch.norm, &launch.backward};
  int count = 0;
  for (; launches.next(); ++count)
    submit(driver, gpu, kernel->main, launch, arguments.data(), stream);
  if (!launches.next_weight_gradient()) return count;
  submit(driver, gpu, kernel->weight_gradient, launch, &arguments[2], stream);
  return count + 1;
}

void Launcher::submit(const Driver& driver, const Gpu& gpu, CUkernel function, const Launch& launch,
                      void** arguments, CUstream stream) const {
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attribute.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = launch.blocks,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = launch.block_size,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = launch.shared_bytes,
                              .hStream = stream,
                              .attrs = &attribute,
                              .numAttrs = dependent_launch && gpu.arch >= 90 ? 1U : 0U};
  driver.check(driver.launch(&config, reinterpret_cast<CUfunction>(function), arguments, nullptr),
               "launch the kernel");
}

}  // namespace ropejit
