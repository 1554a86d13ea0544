#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "runtime/tune/tuner.hpp"
#include "runtime/validate/column_check.hpp"

namespace ropejit {

/// What stands behind a `Runtime`. The command line and the tests use its parts too.
class Engine {
 public:
  /// The parts that need the driver.
  struct GpuSide {
    GpuSide(Engine& engine, const std::string& driver_library);

    Driver driver;
    Kernels kernels;
    Tuner tuner;
    ColumnCheck columns;
  };

  explicit Engine(Options options, std::string driver_library = kDriverLibrary);

  void run(const Problem& problem, Stream stream);

  /// What `run` refuses by the values of the table and the indices, where it reads them first.
  void check_values(const Problem& problem, Stream stream);

  /// Opens the driver at the first call. Throws `Error` where there is none.
  GpuSide& gpu_side();

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] cache::Cache& cache() { return cache_; }
  [[nodiscard]] Builder& builder() { return builder_; }
  [[nodiscard]] Statistics statistics() const;

 private:
  /// The problem's GPU must be current.
  void check_on_gpu(GpuSide& side, const Problem& problem, Stream stream) const;

  Options options_;
  std::string driver_library_;
  Counters counters_;
  cache::Cache cache_;
  Builder builder_;
  std::mutex opening_;
  std::unique_ptr<GpuSide> gpu_side_;
  std::atomic<bool> opened_ = false;
};

}  // namespace ropejit
