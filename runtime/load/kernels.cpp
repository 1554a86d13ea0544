#include "runtime/load/kernels.hpp"

#include <future>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "generator/generate.hpp"
#include "generator/name.hpp"
#include "generator/schedule.hpp"
#include "runtime/cuda/resources.hpp"
#include "runtime/load/stock.hpp"

namespace ropejit {
namespace {

constexpr int kFirstOverlappingArch = 90;

/// `refusal` says why the driver took no entry that is there.
[[noreturn]] void report_miss(const Directories& caches, const Spec& spec, int arch,
                              const std::string& refusal) {
  const Stock stock = take_stock(caches, arch, name_of(spec));
  const std::string anew = fmt::format("--kernel {} {}", name_of(spec.operation), stock.target);
  const std::string cause = refusal.empty()
                                ? ""
                                : fmt::format(
                                      ", but {}. Clear that cache, and name an NVRTC that is no "
                                      "newer than the driver in ROPE_JIT_NVRTC",
                                      refusal);
  fail(ErrorCode::not_cached,
       "ROPE_JIT_COMPILE is off, and no cache serves this call on sm_{}: {}{}. Run: rope-jit "
       "precompile {}",
       arch, stock.findings, cause, stock.rebuild.empty() || stock.usable ? anew : stock.rebuild);
}

}  // namespace

const Kernel& Kernels::get(const Spec& spec, const Gpu& gpu) {
  std::unique_lock map_lock(mutex_);
  Slot& slot = slots_[{name_of(spec), gpu.arch}];
  map_lock.unlock();
  const std::lock_guard lock(slot.mutex);
  if (!slot.kernel) slot.kernel = obtain(spec, gpu);
  return *slot.kernel;
}

void Kernels::load_all(const std::vector<Spec>& specs, const Gpu& gpu) {
  CUcontext context = nullptr;  // It need not be the GPU's primary one.
  driver_.current_context(&context);
  const auto load_one = [&](const Spec& spec) {
    try {
      driver_.check(driver_.push_context(context), "share a context with another thread");
      const Owned<CUcontext> pushed(context, [&](CUcontext own) { driver_.pop_context(&own); });
      get(spec, gpu);
    } catch (const Error& error) {
      if (options_.log) log_line("not loaded ahead: {}", error.what());
    }
  };
  // Where the system allows no new thread, std::async leaves its task to this one.
  std::vector<std::future<void>> tasks;
  tasks.reserve(specs.size());
  for (const Spec& spec : specs) tasks.push_back(std::async(load_one, spec));
  for (std::future<void>& task : tasks) task.get();
}

Kernel Kernels::obtain(const Spec& spec, const Gpu& gpu) {
  const RelaxedCapture relaxed(driver_);
  Kernel kernel{spec};
  if (gpu.arch >= kFirstOverlappingArch && options_.dependent_launch) {
    // A graph holds such a launch as edge data, which came with CUDA 12.3.
    kernel.overlap = driver_.add_edges != nullptr ? Overlap::anywhere : Overlap::outside_graphs;
    kernel.early_trigger = options_.early_trigger;
  }
  std::string refusal;
  for (const int arch : serving_architectures(gpu.arch)) {
    const std::optional<cache::KernelEntry> entry = builder_.find(spec, arch);
    if (!entry) continue;
    const CUresult result = load(*entry, kernel);
    if (result == CUDA_SUCCESS) return kernel;
    refusal = fmt::format("the driver for CUDA {} refused its code from NVRTC {} ({})",
                          driver_.version_text(), entry->compiler, driver_.error_name(result));
  }
  if (!options_.compile) report_miss(cache_.searched(), spec, gpu.arch, refusal);

  const int driver_major = driver_.version / 1000;
  const Nvrtc& nvrtc = builder_.nvrtc(driver_major);
  const cache::KernelEntry entry = builder_.compile(spec, gpu.arch);
  if (const CUresult result = load(entry, kernel); result != CUDA_SUCCESS) {
    fail(ErrorCode::unavailable,
         "the driver for CUDA {} refused code from NVRTC {} at {} ({}). Update the driver, or name "
         "an NVRTC {} that is no newer than it in ROPE_JIT_NVRTC",
         driver_.version_text(), entry.compiler, nvrtc.path().string(), driver_.error_name(result),
         driver_major);
  }
  cache_.store_or_warn(entry);
  return kernel;
}

CUresult Kernels::load(const cache::KernelEntry& entry, Kernel& kernel) const {
  CUlibrary library = nullptr;
  CUresult result =
      driver_.load_library(&library, entry.image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  const auto find = [&](CUkernel& handle, const std::string& name) {
    if (result == CUDA_SUCCESS) result = driver_.library_kernel(&handle, library, name.c_str());
    // Loading is lazy. Only this shows whether the GPU takes the image.
    CUfunction function = nullptr;
    if (result == CUDA_SUCCESS) result = driver_.kernel_function(&function, handle);
  };
  const std::string symbol = entry_point(kernel.spec);
  find(kernel.main, symbol);
  if (schedule_of(kernel.spec.operation).walks) find(kernel.totals, symbol + kTotalsSuffix);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) driver_.check(result, "load a kernel");
  return result;
}

}  // namespace ropejit
