#include "runtime/cuda/driver.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <mutex>

#include "base/fail.hpp"

namespace ropejit {
namespace {

constexpr int kOldestDriver = 12000;
constexpr const char* kForkRemedy =
    "CUDA was initialised before this process was forked; start workers with spawn, or fork "
    "before the first GPU call";

std::atomic<bool> forked_after_init = false;

void watch_for_fork() {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { forked_after_init = true; }); });
}

Gpu describe_gpu(const Driver& driver, int ordinal) {
  CUdevice handle = 0;
  driver.check(driver.device_get(&handle, ordinal), "open a GPU");
  std::array<char, 256> name{};
  driver.check(driver.device_name(name.data(), name.size() - 1, handle), "read a GPU's name");
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    driver.check(driver.device_attribute(&value, which, handle), "read a GPU's attributes");
    return value;
  };
  return {ordinal, handle, name.data(),
          10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
              attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
          // The clock is in kHz, with two transfers to a tick, and the bus is in bits.
          2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
              attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8,
          attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0,
          attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) != 0};
}

void load_functions(void* handle, Driver& driver) {
  const auto get_version =
      reinterpret_cast<PFN_cuDriverGetVersion_v2020>(dlsym(handle, "cuDriverGetVersion"));
  const auto find =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(handle, "cuGetProcAddress_v2"));
  if (get_version == nullptr || get_version(&driver.version) != CUDA_SUCCESS) {
    fail(ErrorCode::unavailable,
         "the libcuda that was found is a stub, not a driver; take its directory out of "
         "LD_LIBRARY_PATH");
  }
  if (driver.version < kOldestDriver || find == nullptr) {
    fail(ErrorCode::unavailable,
         "the NVIDIA driver serves CUDA {}, but 12.0 is needed; install driver 525 or later",
         driver.version_text());
  }
  const auto address_of = [&](const char* symbol, int version) {
    void* address = nullptr;
    if (version > driver.version) return address;
    if (find(symbol, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr) !=
            CUDA_SUCCESS ||
        address == nullptr) {
      fail(ErrorCode::unavailable, "the driver for CUDA {} lacks {}; update it",
           driver.version_text(), symbol);
    }
    return address;
  };
#define ROPEJIT_LOAD(member, symbol, version) \
  driver.member = reinterpret_cast<PFN_##symbol##_v##version>(address_of(#symbol, version));
  ROPEJIT_DRIVER_FUNCTIONS(ROPEJIT_LOAD)
#undef ROPEJIT_LOAD
}

}  // namespace

Driver::Driver(const std::string& library) {
  refuse_if_forked();
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    fail(ErrorCode::unavailable,
         "no NVIDIA driver was found ({}); install driver 525 or later, or start the container "
         "with its GPUs",
         dlerror());
  }
  load_functions(handle, *this);
  const CUresult result = init(0);
  if (result == CUDA_ERROR_NOT_INITIALIZED) {
    fail(ErrorCode::unavailable, "the driver does not start. Most likely {}", kForkRemedy);
  }
  if (result != CUDA_SUCCESS) {
    fail(ErrorCode::unavailable,
         "the driver for CUDA {} has no usable GPU ({}); check nvidia-smi and CUDA_VISIBLE_DEVICES",
         version_text(), error_name(result));
  }
  watch_for_fork();
  int count = 0;
  check(device_count(&count), "count the GPUs");
  for (int ordinal = 0; ordinal < count; ++ordinal) gpus.push_back(describe_gpu(*this, ordinal));
}

const Gpu& Driver::gpu(int ordinal) const {
  if (ordinal < 0 || static_cast<std::size_t>(ordinal) >= gpus.size()) {
    refuse("device {} was asked for, but this process sees {} GPU(s)", ordinal, gpus.size());
  }
  return gpus[ordinal];
}

std::string Driver::version_text() const {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::string Driver::error_name(CUresult result) const {
  const char* name = nullptr;
  if (get_error_name(result, &name) == CUDA_SUCCESS && name != nullptr) return name;
  return fmt::format("error {}", static_cast<int>(result));
}

bool Driver::may_be_capturing(CUstream stream) const {
  CUstreamCaptureStatus status{};
  return is_capturing(stream, &status) != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void Driver::throw_failure(CUresult result, const char* action) const {
  fail(ErrorCode::driver_failed, "could not {}: {}", action, error_name(result));
}

void refuse_if_forked() {
  if (forked_after_init.load(std::memory_order_relaxed))
    fail(ErrorCode::unavailable, "{}", kForkRemedy);
}

}  // namespace ropejit
