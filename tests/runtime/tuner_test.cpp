#include <malloc.h>

#include <set>
#include <thread>

#include "generator/name.hpp"
#include "runtime/cuda/resources.hpp"
#include "runtime/tune/rehearsal.hpp"
#include "tests/support/fake_gpu.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak]] std::size_t __sanitizer_get_current_allocated_bytes();

namespace ropejit::test {
namespace {

std::size_t bytes_in_use() {
  return __sanitizer_get_current_allocated_bytes != nullptr
             ? __sanitizer_get_current_allocated_bytes()
             : mallinfo2().uordblks;
}

class Tuning : public FakeGpu {
 protected:
  Tuning() {
    script.on_launch = [this](const fake_cuda::LaunchRecord& launch) { last = launch; };
  }

  /// Every other block size takes 10 microseconds.
  void let_block_size_take(unsigned block_size, double microseconds) {
    script.cost = [=](const auto& launch) {
      return launch.block_size == block_size ? microseconds : 10.0;
    };
  }

  void store_record(const std::function<void(cache::TuningRecord&)>& change) {
    Engine engine = new_engine();
    const Plan plan = make_plan(resolve(Probe().call));
    cache::TuningRecord record{name_of(plan.operation),
                               "Fake GPU 90",
                               plan.regime.layout_class(),
                               plan.regime.size_log2,
                               name_of(Spec{plan.operation, {2, CacheHints::stream_both}}),
                               96,
                               false};
    change(record);
    engine.cache().store(record);
  }

  fake_cuda::LaunchRecord last{};
};

TEST_F(Tuning, WinnerIsUsedAndStoredAndTheDataRotatedOnce) {
  let_block_size_take(512, 5.0);
  EXPECT_EQ(run_new_engine().launches, 1);
  EXPECT_EQ(last.block_size, 512);
  let_block_size_take(64, 1.0);
  EXPECT_EQ(run_new_engine().tunings, 0);
  EXPECT_EQ(last.block_size, 512);
  EXPECT_EQ(tally.live_allocations, 0);
}

TEST_F(Tuning, DefaultStaysUnlessBeatenByMoreThanTheNoise) {
  let_block_size_take(512, 9.95);
  run_new_engine();
  EXPECT_EQ(last.block_size, kDefaultBlockSize);
}

TEST_F(Tuning, LookaheadIsTunedAndStored) {
  script.execute = false;
  Probe probe(100'000);
  const Problem problem = resolve(probe.call);
  options.tune = false;
  new_engine().run(problem, nullptr);
  const unsigned usual = last.tokens_ahead;
  ASSERT_GT(usual, 0);
  script.cost = [=](const auto& launch) { return launch.tokens_ahead == 2 * usual ? 5.0 : 10.0; };
  for (const bool tune : {true, false}) {
    options.tune = tune;
    new_engine().run(problem, nullptr);
    EXPECT_EQ(last.tokens_ahead, 2 * usual);
  }
}

TEST_F(Tuning, AWalkIsTunedOnlyWhereItsTrialsHaveItsSize) {
  script.execute = false;
  script.cost = [](const auto& launch) { return 1.0 + launch.tokens_ahead; };
  for (const std::int64_t tokens : {10'000'000, 100'000}) {
    std::vector<float> values(2 * tokens);
    Probe probe(tokens);
    probe.call.norm.scope = NormScope::per_head;
    Tensor gradient = probe.call.tensors[0].input;
    gradient.data = values.data();
    const Problem problem = resolve_backward(probe.call, {{gradient, gradient}}, {});
    options.tune = false;
    new_engine().run(problem, nullptr);
    const unsigned usual = last.tokens_ahead;
    options.tune = true;
    Engine engine = new_engine();
    engine.run(problem, nullptr);
    const bool fits = moved_bytes(problem) <= kWholeTrialBytes;
    EXPECT_EQ(fits, tokens == 100'000);
    EXPECT_EQ(engine.statistics().tunings, fits ? 1 : 0);
    EXPECT_EQ(last.tokens_ahead < usual, fits);
  }
}

TEST_F(Tuning, ASmallFirstCallIsNotTuned) {
  script.execute = false;
  script.l2_bytes = 64'000;
  for (const std::int64_t tokens : {1000, 1001}) {
    Engine engine = new_engine();
    Probe(tokens).run(engine);
    EXPECT_EQ(engine.statistics().tunings, tokens == 1000 ? 0 : 1);
  }
}

TEST_F(Tuning, TheFirstCallLoadsWhatRecordsNameForOtherSizes) {
  script.execute = options.tune = false;
  store_record([](auto&) {});
  Engine engine = new_engine();
  Probe(1000).run(engine);
  const std::uint64_t compiles = engine.statistics().compiles;
  Probe().run(engine);
  EXPECT_TRUE(last.kernel.ends_with("-h2-stream_both"));
  EXPECT_EQ(engine.statistics().compiles, compiles);
}

TEST_F(Tuning, ARecordOfASmallKernelServesOnlyPlainCalls) {
  options.tune = false;
  store_record([](auto& record) { record.kernel += "-small"; });
  Probe probe;
  for (const bool plain : {true, false}) {
    if (!plain) probe.call.token_range = {0, 0};
    Engine engine = new_engine();
    probe.run(engine);
    EXPECT_EQ(last.kernel.ends_with("-small"), plain) << last.kernel;
  }
}

TEST_F(Tuning, ABackwardOfNoTokensHasNothingToTime) {
  std::array<float, 2> weight{1.0F, 1.0F};
  std::array<float, 2> totals{7.0F, 7.0F};
  Probe probe;
  Operand& operand = probe.call.tensors[0];
  operand.input.shape[0] = operand.output.shape[0] = 0;
  operand.norm_weight = {weight.data(), DType::fp32, {2}};
  probe.call.norm.scope = NormScope::per_head;
  const Gradient gradient{operand.input, operand.input, {totals.data(), DType::fp32, {2}}};
  Engine engine = new_engine();
  engine.run(resolve_backward(probe.call, {gradient}, {}), nullptr);
  EXPECT_EQ(totals, (std::array{0.0F, 0.0F}));
  EXPECT_EQ(engine.statistics().tunings, 0);
}

TEST_F(Tuning, RecordThatWouldChangeASumIsNotFollowed) {
  script.execute = options.tune = false;
  Probe probe;
  probe.call.norm.scope = NormScope::across_heads;
  const Problem problem = resolve(probe.call);
  const Plan plan = make_plan(problem);
  new_engine().cache().store(cache::TuningRecord{name_of(plan.operation), "Fake GPU 90",
                                                 plan.regime.layout_class(), plan.regime.size_log2,
                                                 name_of(Spec{plan.operation, {3}}), 128, true});
  new_engine().run(problem, nullptr);
  EXPECT_TRUE(last.kernel.ends_with("-h1-keep_table")) << last.kernel;
}

TEST_F(Tuning, WithoutMemoryTheDefaultRunsAndIsNotStored) {
  script.out_of_memory = true;
  EXPECT_EQ(run_new_engine().tunings, 0);
  EXPECT_TRUE(cache.files(cache::kTuningSuffix).empty());
}

TEST_F(Tuning, SwitchedOffItStillUsesRecords) {
  options.tune = false;
  const int allocations = tally.allocations;
  EXPECT_EQ(run_new_engine().tunings, 0);
  EXPECT_EQ(tally.allocations, allocations);
  store_record([](auto&) {});
  run_new_engine();
  EXPECT_EQ(last.block_size, 96);
  EXPECT_TRUE(last.kernel.ends_with("-h2-stream_both"));
  EXPECT_FALSE(last.dependent);
}

TEST_F(Tuning, RecordThatCannotBeFollowedGivesWayToTheDefault) {
  options.tune = false;
  run_new_engine();
  const std::string usual = last.kernel;
  const std::vector<std::function<void(cache::TuningRecord&)>> changes{
      [](auto& record) { record.block_size = 4096; },
      [](auto& record) { record.block_size = 33; },
      [](auto& record) { record.lookahead = -1; },
      [](auto& record) { record.kernel = "d64-half-bf16-linear-cos_sin.fp32-w8-h1"; },
      [](auto& record) { record.kernel = "\"; #include </etc/passwd>"; },
      [&](auto&) { options.compile = false; }};
  for (const auto& change : changes) {
    store_record(change);
    run_new_engine();
    EXPECT_EQ(last.kernel, usual);
    EXPECT_EQ(last.block_size, kDefaultBlockSize);
  }
}

TEST_F(Tuning, FirstCallInsideACaptureIsNotTuned) {
  Engine engine = new_engine();
  const WorkStream stream(engine.gpu_side().driver);
  Probe captured;
  EXPECT_TRUE(survives_capture(stream, [&] { captured.run(engine, stream.get()); }));
  EXPECT_TRUE(Probe().run(engine, stream.get()));
  EXPECT_EQ(engine.statistics().tunings, 0);
  EXPECT_TRUE(cache.files(cache::kTuningSuffix).empty());
}

TEST_F(Tuning, AnotherThreadsCaptureSurvives) {
  Engine engine = new_engine();
  const WorkStream stream(engine.gpu_side().driver);
  EXPECT_TRUE(survives_capture(
      stream, [&] { std::thread([&] { EXPECT_TRUE(Probe().run(engine)); }).join(); }));
  EXPECT_EQ(engine.statistics().tunings, 1);
}

TEST_F(Tuning, NoCallAfterTheFirstCompilesLoadsOrWaits) {
  script.execute = false;
  Engine engine = new_engine();
  Probe probe(1 << 20);
  Operand& operand = probe.call.tensors[0];
  std::set<std::string> kernels;
  std::optional<Statistics> first;
  int waits = 0;
  for (std::int64_t length = 1; length <= 1 << 16; length += 1 + length / 3) {
    for (const std::int64_t heads : {1, 16}) {
      operand.input.shape = operand.output.shape = {length, heads, 2};
      probe.call.positions = Grid{.sizes = {length}, .origin = {length % 1000}};
      probe.run(engine);
      kernels.insert(last.kernel);
      if (first) continue;
      first = engine.statistics();
      waits = tally.synchronisations;
    }
  }
  EXPECT_EQ(kernels.size(), 3);
  EXPECT_EQ(first.value().compiles, kernels.size());
  EXPECT_EQ(engine.statistics().compiles, kernels.size());
  EXPECT_EQ(engine.statistics().cache_hits, 0);
  EXPECT_EQ(engine.statistics().tunings, 1);
  EXPECT_EQ(tally.synchronisations, waits);
}

TEST_F(Tuning, AMillionWarmCallsWaitForNothingAndKeepNoMemory) {
  script = {.execute = false};
  Engine engine = new_engine();
  const Probe probe;
  const Problem problem = resolve(probe.call);
  engine.run(problem, nullptr);
  const int waits = tally.synchronisations;
  const int allocations = tally.allocations;
  const std::size_t before = bytes_in_use();
  for (int i = 0; i < 1'000'000; ++i) engine.run(problem, nullptr);
  EXPECT_LE(bytes_in_use(), before);
  EXPECT_EQ(tally.synchronisations, waits);
  EXPECT_EQ(tally.allocations, allocations);
}

}  // namespace
}  // namespace ropejit::test
