#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <optional>
#include <vector>

#include "base/dtype.hpp"
#include "measure/staging.hpp"
#include "runtime/engine.hpp"
#include "runtime/host/scalar.hpp"
#include "runtime/validate/resolve.hpp"
#include "tests/support/temporary_directory.hpp"

namespace ropejit::test {

enum class Backend : std::uint8_t { executor, gpu };

inline constexpr std::int64_t kHighest = std::numeric_limits<std::int64_t>::max();
inline constexpr std::int64_t kLowest = std::numeric_limits<std::int64_t>::min();

inline std::int64_t elements_of(const Extents& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

/// Each of these tests runs on the CPU executor, and on a GPU where there is one.
class OnDevice : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    Options options{.cache_dir = cache_.path(), .tune = on_gpu()};
    if (!on_gpu()) options.nvrtc = {FAKE_CUDA_LIBRARY};
    engine_ = std::make_unique<Engine>(options, on_gpu() ? kDriverLibrary : FAKE_CUDA_LIBRARY);
    try {
      engine_->gpu_side();
    } catch (const Error& error) {
      if (!on_gpu()) throw;
      GTEST_SKIP() << error.what();
    }
    current_ = std::make_unique<CurrentGpu>(driver(), gpu());
    stream_ = std::make_unique<WorkStream>(driver());
  }

  [[nodiscard]] static bool on_gpu() { return GetParam() == Backend::gpu; }
  Engine& engine() { return *engine_; }
  const Driver& driver() { return engine_->gpu_side().driver; }
  const Gpu& gpu() { return driver().gpu(0); }
  const WorkStream& stream() { return *stream_; }

  void apply(const Call& call) { engine_->run(resolve(call), stream_->get()); }

  void launch(const Problem& problem, Knobs knobs, int block_size,
              std::int64_t max_threads = Launches::kMaxThreads) {
    const Plan plan = make_plan(problem);
    const Launcher launcher{&engine_->gpu_side().kernels.get({plan.operation, knobs}, gpu()),
                            block_size};
    launcher.run(driver(), gpu(), problem, plan, stream_->get(), max_threads);
  }

  Tensor indices(const Extents& shape, const std::vector<std::int64_t>& values) {
    return upload_raw(DType::int64, shape, values);
  }

  /// Device memory that lasts for the test.
  char* allocate(std::size_t bytes) { return memory_.emplace_back(stream_->allocate(bytes)).get(); }

  /// A dense tensor that ends where its allocation ends.
  template <class T>
  Tensor upload_raw(DType dtype, const Extents& shape, const std::vector<T>& elements) {
    const Tensor tensor{allocate(elements.size() * sizeof(T)), dtype, shape};
    overwrite(tensor, elements);
    return tensor;
  }

  template <class T>
  void overwrite(const Tensor& tensor, const std::vector<T>& elements) {
    stream_->copy(tensor.data, elements.data(), elements.size() * sizeof(T));
    stream_->wait();
  }

  Tensor upload(DType dtype, const Extents& shape, const std::vector<double>& values) {
    std::vector<char> bytes(values.size() * size_of(dtype));
    for (std::size_t i = 0; i < values.size(); ++i)
      store_real(&bytes[i * size_of(dtype)], dtype, values[i]);
    return upload_raw(dtype, shape, bytes);
  }

  template <class T>
  std::vector<T> download_raw(const void* address, std::size_t count) {
    std::vector<T> elements(count);
    stream_->copy(elements.data(), address, count * sizeof(T));
    stream_->wait();
    return elements;
  }

  std::vector<double> download(const Tensor& tensor, std::size_t count) {
    const auto bytes = download_raw<char>(tensor.data, count * size_of(tensor.dtype));
    std::vector<double> values(count);
    for (std::size_t i = 0; i < count; ++i)
      values[i] = load_real(&bytes[i * size_of(tensor.dtype)], tensor.dtype);
    return values;
  }

 private:
  TemporaryDirectory cache_;
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<CurrentGpu> current_;
  std::unique_ptr<WorkStream> stream_;
  std::vector<DeviceMemory> memory_;
};

#define ROPEJIT_ON_BOTH_BACKENDS(suite)                                                           \
  INSTANTIATE_TEST_SUITE_P(Executor, suite, testing::Values(Backend::executor), name_of_backend); \
  INSTANTIATE_TEST_SUITE_P(Gpu, suite, testing::Values(Backend::gpu), name_of_backend)

inline std::string name_of_backend(const testing::TestParamInfo<Backend>& info) {
  return info.param == Backend::gpu ? "gpu" : "cpu";
}

}  // namespace ropejit::test
