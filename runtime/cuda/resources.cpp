#include "runtime/cuda/resources.hpp"

#include <algorithm>
#include <map>
#include <mutex>

namespace ropejit {
namespace {

CUdeviceptr device_pointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

}  // namespace

void CurrentGpu::push(const Gpu& gpu) {
  // Retained once and never released: kernels and graphs may outlive any owner. Nor is the map
  // destroyed, since exit handlers may still launch.
  static std::mutex mutex;
  static auto& contexts = *new std::map<std::pair<void*, CUdevice>, CUcontext>;
  CUcontext context = nullptr;
  {
    const std::lock_guard lock(mutex);
    CUcontext& known = contexts[{reinterpret_cast<void*>(driver_.init), gpu.handle}];
    if (known == nullptr) {
      driver_.check(driver_.retain_primary_context(&known, gpu.handle), "create a context");
    }
    context = known;
  }
  driver_.check(driver_.push_context(context), "switch to the tensors' device");
  pushed_ = true;
}

WorkStream::WorkStream(const Driver& driver) : driver_(driver) {
  CUstream stream = nullptr;
  driver.check(driver.create_stream(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  stream_ = Owned<CUstream>(stream, [&driver](CUstream owned) {
    driver.synchronize(owned);  // Freed memory returns to the system at a synchronisation.
    driver.destroy_stream(owned);
  });
}

DeviceMemory WorkStream::allocate(std::size_t bytes) const {
  CUdeviceptr address = 0;
  driver_.check(driver_.allocate(&address, std::max<std::size_t>(bytes, 1), get()),
                "allocate GPU memory");
  return {reinterpret_cast<char*>(address),  // NOLINT(performance-no-int-to-ptr)
          [this](char* owned) { driver_.free(device_pointer(owned), get()); }};
}

void WorkStream::fill(char* target, std::uint8_t byte, std::size_t bytes) const {
  driver_.check(driver_.fill(device_pointer(target), byte, bytes, get()), "fill GPU memory");
}

void WorkStream::copy(void* target, const void* source, std::size_t bytes) const {
  driver_.check(driver_.copy(device_pointer(target), device_pointer(source), bytes, get()),
                "copy memory");
}

void WorkStream::wait() const {
  driver_.check(driver_.synchronize(get()), "finish work on the GPU");
}

}  // namespace ropejit
