#include "runtime/engine.hpp"

#include "base/log.hpp"
#include "generator/name.hpp"
#include "runtime/cuda/resources.hpp"
#include "runtime/host/reference.hpp"
#include "runtime/host/rows.hpp"
#include "runtime/validate/index_check.hpp"

namespace ropejit {

Engine::GpuSide::GpuSide(Engine& engine, const std::string& driver_library)
    : driver(driver_library),
      kernels(engine.options_, driver, engine.cache_, engine.builder_),
      tuner(engine.options_, driver, engine.cache_, kernels, engine.counters_) {}

Engine::Engine(Options options, std::string driver_library)
    : options_(std::move(options)),
      driver_library_(std::move(driver_library)),
      cache_(options_.cache_dir, options_.read_only_caches),
      builder_(options_, cache_, counters_) {}

void Engine::run(const Problem& problem, Stream stream) {
  if (!has_work(problem)) return;
  if (problem.device == kHost) {
    check_values(problem, stream);
    if (!run_rows(problem)) run_on_host(problem);
    ++counters_.host_calls;
    if (options_.log) log_line("on the CPU: {}", name_of(make_plan(problem).operation));
    return;
  }
  GpuSide& side = gpu_side();
  const Gpu& gpu = side.driver.gpu(problem.device);
  const CurrentGpu current(side.driver, gpu);
  check_on_gpu(side, problem, stream);
  const Plan plan = make_plan(problem);
  Launcher launcher = side.tuner.launcher(problem, plan, gpu, stream);
  launcher.dependent_launch &= problem.dependent_launch;
  counters_.launches += launcher.run(side.driver, gpu, problem, plan, stream);
}

void Engine::check_values(const Problem& problem, Stream stream) {
  if (problem.device == kHost) {
    check_columns_on_host(problem);
    return check_indices_on_host(problem);
  }
  GpuSide& side = gpu_side();
  const CurrentGpu current(side.driver, side.driver.gpu(problem.device));
  check_on_gpu(side, problem, stream);
}

void Engine::check_on_gpu(GpuSide& side, const Problem& problem, Stream stream) const {
  side.columns.on_gpu(side.driver, problem, stream);
  if (options_.check) check_indices_on_gpu(side.driver, problem, stream);
}

Engine::GpuSide& Engine::gpu_side() {
  // Before any lock, which a thread that did not survive the fork may hold.
  refuse_if_forked();
  if (!opened_.load(std::memory_order_acquire)) {
    const std::lock_guard lock(opening_);
    if (!gpu_side_) gpu_side_ = std::make_unique<GpuSide>(*this, driver_library_);
    opened_.store(true, std::memory_order_release);
  }
  return *gpu_side_;
}

Statistics Engine::statistics() const {
  return {.launches = counters_.launches,
          .host_calls = counters_.host_calls,
          .compiles = counters_.compiles,
          .cache_hits = counters_.cache_hits,
          .tunings = counters_.tunings};
}

}  // namespace ropejit
