#pragma once

#include <functional>
#include <vector>

#include "measure/staging.hpp"
#include "runtime/cuda/timer.hpp"
#include "runtime/engine.hpp"

namespace ropejit {

struct Comparison {
  std::vector<Timing> launchers;
  Timing copy;  ///< A device-to-device copy that moves as many bytes.
};

/// One workload on a GPU, ready to be run, checked and timed with any launcher. The GPU is current
/// for this thread while the experiment lives.
class Experiment {
 public:
  Experiment(Engine& engine, const Workload& workload, int device = 0);

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] const Plan& plan() const { return plan_; }
  /// Read plus written, with the table's where the workload counts them.
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  /// What a call would use, tuning first if it would.
  Launcher usual_launcher();
  /// With the default settings. Compiles if need be.
  Launcher launcher(Knobs knobs);
  /// Compiles these variants side by side, so that `launcher` has them at once.
  void prepare(const std::vector<Knobs>& variants);

  /// Runs once on fresh data and returns what was written.
  Results run(const Launcher& launcher);
  /// The same, held against fp64.
  Verdict verify(const Launcher& launcher) { return judge(sample_, run(launcher)); }

  /// At least 12 launches in a graph, over enough sets of buffers to pass 500 MB (at most 64).
  Comparison time(const std::vector<Launcher>& launchers, int replays = 15);
  /// The same with each launch followed by a kernel, without cache hints, that reads its outputs.
  std::vector<Timing> time_with_reader(const std::vector<Launcher>& launchers, int replays = 15);

 private:
  /// Queues one step of work on the stream.
  using Step = std::function<void(int index)>;

  [[nodiscard]] Owned<CUgraph> capture(const Step& step) const;
  Comparison compare(const std::vector<Launcher>& launchers, const Step& after_launch, int replays);
  void launch(const Launcher& launcher, int step) const;
  [[nodiscard]] int steps() const;

  Engine::GpuSide& side_;
  const Gpu& gpu_;
  CurrentGpu current_;
  WorkStream stream_;
  Sample sample_;
  std::int64_t bytes_;
  Staging staging_;
  std::vector<Problem> problems_;
  Plan plan_;
};

struct Benchmark {
  std::string kernel;
  int block_size = 0;
  std::int64_t bytes = 0;
  Timing time, copy;
  Verdict verdict;

  [[nodiscard]] double copy_ratio() const { return copy.microseconds / time.microseconds; }
  [[nodiscard]] double gigabytes_per_second() const {
    return static_cast<double>(bytes) / time.microseconds / 1e3;
  }
};

/// Checks and times a workload as a caller would get it.
Benchmark benchmark(Engine& engine, const Workload& workload, int device = 0);

}  // namespace ropejit
