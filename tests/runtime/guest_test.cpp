// What the runtime must leave alone in the process that it lives in.

#include <algorithm>

#include "measure/experiment.hpp"
#include "tests/support/fake_gpu.hpp"

namespace ropejit::test {
namespace {

class Guest : public FakeGpu {
 protected:
  Guest() {
    script.on_launch = [this](const fake_cuda::LaunchRecord& launch) {
      launches.push_back(launch);
    };
  }

  [[nodiscard]] std::size_t dependent_launches() const {
    return std::count_if(launches.begin(), launches.end(),
                         [](const auto& launch) { return launch.dependent; });
  }

  std::vector<fake_cuda::LaunchRecord> launches;
};

TEST_F(Guest, TuningCapturesNothingAndKeepsNoPool) {
  const int captures = tally.captures;
  EXPECT_EQ(run_new_engine().tunings, 1);
  EXPECT_EQ(tally.captures, captures);
  EXPECT_EQ(tally.live_pools, 0);
  EXPECT_EQ(tally.live_allocations, 0);
}

TEST_F(Guest, TrialsOverlapAsCallsDo) {
  run_new_engine();
  EXPECT_EQ(launches.size() - dependent_launches(), kBlockSizes.size() + 1)
      << "only the first kernel of each graph has none before it";
}

TEST_F(Guest, WithoutMemoryPoolsCallsAreUntunedAndMeasuringWorks) {
  script.memory_pools = false;
  options.check = true;
  const int allocations = tally.allocations;
  EXPECT_EQ(run_new_engine().tunings, 0);
  EXPECT_EQ(tally.allocations, allocations);

  Engine engine = new_engine();
  const Workload workload{.operation = make_plan(resolve(Probe().call)).operation};
  EXPECT_TRUE(benchmark(engine, workload).verdict.passed());
  EXPECT_EQ(tally.live_allocations, 0);
}

TEST_F(Guest, OnlyTheSettingLetsASuccessorStartEarlyAndAllShareAKernel) {
  const auto launched = [&](bool allowed_by_call) {
    Engine engine = new_engine();
    Probe probe;
    probe.call.dependent_launch = allowed_by_call;
    EXPECT_TRUE(probe.run(engine));
    return std::pair(launches.back().dependent, launches.back().early_trigger);
  };
  EXPECT_EQ(launched(true), std::pair(true, false));
  options.compile = false;
  options.early_trigger = true;
  EXPECT_EQ(launched(true), std::pair(true, true));
  EXPECT_EQ(launched(false), std::pair(false, false));
  options.dependent_launch = false;
  EXPECT_EQ(launched(true), std::pair(false, false));
}

TEST_F(Guest, OfSeveralLaunchesOnlyTheLastHoldsItsSuccessorBack) {
  script.execute = options.tune = false;
  Engine engine = new_engine();
  const Driver& driver = engine.gpu_side().driver;
  const CurrentGpu current(driver, driver.gpu(0));
  const WorkStream stream(driver);
  for (const char* name : {"qwen3-norm-backward", "sequence-scales"}) {
    Workload workload = workload_named(name);
    workload.tokens = 2;
    workload.table_rows = 0;
    const Sample sample(workload);
    launches.clear();
    engine.run(Staging(stream, sample, 0).invocation().problem(), stream.get());
    ASSERT_GT(launches.size(), 1) << name;
    for (const fake_cuda::LaunchRecord& launch : launches)
      EXPECT_EQ(launch.early_trigger, &launch != &launches.back()) << name;
  }
}

TEST_F(Guest, TuningWithDependentLaunchOffDoesNotSwitchItOffForOthers) {
  options.dependent_launch = false;
  EXPECT_EQ(run_new_engine().tunings, 1);
  EXPECT_EQ(dependent_launches(), 0);
  options.dependent_launch = true;
  EXPECT_EQ(run_new_engine().tunings, 0);
  EXPECT_TRUE(launches.back().dependent);
}

TEST_F(Guest, GraphsGetDependentLaunchesFromCuda12Point3On) {
  script.nvrtc_version = 12000;
  for (const auto& [version, in_graphs] : {std::pair{12020, false}, {12030, true}}) {
    SCOPED_TRACE(version);
    script.driver_version = version;
    const TemporaryDirectory empty;
    options.cache_dir = empty.path();
    launches.clear();
    Engine engine = new_engine();
    EXPECT_TRUE(Probe().run(engine));
    EXPECT_EQ(engine.statistics().tunings, 1);
    EXPECT_TRUE(launches.back().dependent);
    EXPECT_EQ(dependent_launches() > 1, in_graphs);

    const WorkStream stream(engine.gpu_side().driver);
    EXPECT_TRUE(survives_capture(stream, [&] { Probe().run(engine, stream.get()); }));
    EXPECT_EQ(launches.back().dependent, in_graphs);
  }
}

}  // namespace
}  // namespace ropejit::test
