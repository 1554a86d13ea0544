// Many processes on one cache. The test's own process never opens the driver, so that it may fork.

#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "cache/files.hpp"
#include "tests/support/fake_gpu.hpp"

namespace ropejit::test {
namespace {

class Processes : public FakeGpu {
 protected:
  bool run_job() {
    Engine engine = new_engine();
    return Probe().run(engine);
  }

  pid_t spawn_job() {
    return spawn([&] { return run_job(); });
  }

  void expect_whole_kernels() {
    const auto kernels = cache.files(cache::kKernelSuffix);
    ASSERT_EQ(kernels.size(), 3) << "one for each variant";
    for (const auto& path : kernels) {
      EXPECT_EQ(cache::decode_kernel(cache::read_file(path).value_or("")).condition,
                cache::Condition::intact);
    }
  }
};

TEST_F(Processes, PrecompileThenForkThenLaunch) {
  Engine engine = new_engine();
  const Operation operation = make_plan(resolve(Probe().call)).operation;
  for (const Spec& spec : default_variants(operation))
    engine.cache().store(engine.builder().compile(spec, 90));
  EXPECT_EQ(tally.inits, 0);
  const std::uint64_t compiles = engine.statistics().compiles;
  EXPECT_TRUE(succeeded(
      spawn([&] { return Probe().run(engine) && engine.statistics().compiles == compiles; })));
}

TEST_F(Processes, SixteenColdStartsLeaveOneEntry) {
  script.on_compile = [] { std::this_thread::sleep_for(std::chrono::milliseconds(200)); };
  std::vector<pid_t> children(16);
  testing::internal::CaptureStderr();
  for (pid_t& child : children) child = spawn_job();
  for (const pid_t child : children) EXPECT_TRUE(succeeded(child));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");  // Nobody warns of a lost race.
  expect_whole_kernels();
  EXPECT_TRUE(cache.files(cache::kTemporarySuffix).empty());
}

TEST_F(Processes, SuspendedOrKilledBuilderHoldsNobodyUp) {
  script.on_compile = [] { raise(SIGSTOP); };
  const pid_t builder = spawn_job();
  int status = 0;
  ASSERT_EQ(waitpid(builder, &status, WUNTRACED), builder);
  ASSERT_TRUE(WIFSTOPPED(status));
  script.on_compile = nullptr;
  EXPECT_TRUE(succeeded(spawn_job()));
  kill(builder, SIGKILL);
  EXPECT_FALSE(succeeded(builder));
  EXPECT_TRUE(succeeded(spawn_job()));
  expect_whole_kernels();
}

TEST_F(Processes, JobsSurviveOthersKillingDamagingAndPruning) {
  ASSERT_TRUE(succeeded(spawn_job()));
  const auto run_jobs = [&](int count) {
    if (std::freopen("/dev/null", "w", stderr) == nullptr)
      return false;  // Pruned temporaries warn.
    for (int i = 0; i < count; ++i) {
      if (!run_job()) return false;
    }
    return true;
  };
  const pid_t vandal = spawn([&] {
    std::mt19937 random(1);
    for (std::error_code ignored;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
      for (const auto& entry : std::filesystem::directory_iterator(cache.path())) {
        if (random() % 3 == 0) std::filesystem::remove(entry, ignored);
        if (random() % 3 == 0) std::filesystem::resize_file(entry, random() % 9000, ignored);
        if (random() % 3 == 0)
          std::fstream(entry.path()).seekp(static_cast<int>(random() % 200)).put('x');
      }
    }
    return true;
  });
  std::vector<pid_t> workers(8);
  for (pid_t& worker : workers) worker = spawn([&] { return run_jobs(20); });
  for (int round = 0; round < 20; ++round) {
    const pid_t victim = spawn([&] { return run_jobs(1000); });
    std::this_thread::sleep_for(std::chrono::milliseconds(5 * round));
    kill(victim, SIGKILL);
    waitpid(victim, nullptr, 0);
  }
  for (const pid_t worker : workers) EXPECT_TRUE(succeeded(worker));
  kill(vandal, SIGKILL);
  int status = 0;
  waitpid(vandal, &status, 0);
  EXPECT_TRUE(WIFSIGNALED(status)) << "the damage stopped early";
  EXPECT_TRUE(succeeded(spawn_job()));
  expect_whole_kernels();
}

}  // namespace
}  // namespace ropejit::test
