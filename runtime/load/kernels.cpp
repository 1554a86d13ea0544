#include "runtime/load/kernels.hpp"

#include "base/fail.hpp"
#include "generator/generate.hpp"
#include "generator/name.hpp"
#include "generator/schedule.hpp"
#include "runtime/cuda/resources.hpp"

namespace ropejit {
namespace {

constexpr int kFirstOverlappingArch = 90;

}  // namespace

const Kernel& Kernels::get(const Spec& spec, const Gpu& gpu) {
  std::unique_lock map_lock(mutex_);
  Slot& slot = slots_[{name_of(spec), gpu.arch}];
  map_lock.unlock();
  const std::lock_guard lock(slot.mutex);
  if (!slot.kernel) slot.kernel = obtain(spec, gpu);
  return *slot.kernel;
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
  // Code for an earlier minor version runs too: sm_80 on sm_86.
  for (int arch = gpu.arch; arch / 10 == gpu.arch / 10; --arch) {
    const std::optional<cache::KernelEntry> entry = builder_.find(spec, arch);
    if (!entry) continue;
    const CUresult result = load(*entry, kernel);
    if (result == CUDA_SUCCESS) return kernel;
    refusal = fmt::format(" that the driver for CUDA {} accepts (one from NVRTC {} gave {})",
                          driver_.version_text(), entry->compiler, driver_.error_name(result));
  }
  if (!options_.compile) {
    fail(ErrorCode::not_cached,
         "ROPE_JIT_COMPILE is off, and no cache has a kernel for this call{}. Run: rope-jit "
         "precompile --kernel {} --arch sm_{}",
         refusal, name_of(spec.operation), gpu.arch);
  }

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
  const auto find = [&](CUkernel& handle, const char* name) {
    if (result == CUDA_SUCCESS) result = driver_.library_kernel(&handle, library, name);
    // Loading is lazy. Only this shows whether the GPU takes the image.
    CUfunction function = nullptr;
    if (result == CUDA_SUCCESS) result = driver_.kernel_function(&function, handle);
  };
  find(kernel.main, kEntryPoint);
  if (schedule_of(kernel.spec.operation).walks) find(kernel.totals, kTotalsEntryPoint);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) driver_.check(result, "load a kernel");
  return result;
}

}  // namespace ropejit
