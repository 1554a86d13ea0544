// An index that misses ends the process that launched it, so each of these calls gets a new one.

#include <fmt/format.h>

#include <cmath>
#include <random>

#include "runtime/buffers.hpp"
#include "runtime/host/locate.hpp"
#include "runtime/shift.hpp"
#include "runtime/validate/index_check.hpp"
#include "runtime/validate/shift.hpp"
#include "tests/fake_cuda/executor.hpp"
#include "tests/kernels/on_device.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/random_workload.hpp"

namespace ropejit::test {
namespace {

class Misses : public OnDevice {
 protected:
  // A forked child cannot use its parent's driver. One that asserts leaves its files to us.
  Misses() {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    setenv("TMPDIR", left_.path().c_str(), 1);
  }
  ~Misses() override { setenv("TMPDIR", left_.path().parent_path().c_str(), 1); }

  /// An access outside the tensors would end the process in another way: on the CPU through ASan.
  void expect_assertion(const std::function<void()>& work, const std::string& pattern) {
    const auto run = [&] {
      work();
      const bool asserted = driver().synchronize(stream().get()) == CUDA_ERROR_ASSERT;
      std::_Exit(asserted ? fake_cuda::kAssertionStatus : 0);
    };
    EXPECT_EXIT(run(), testing::ExitedWithCode(fake_cuda::kAssertionStatus), pattern);
  }

  /// The kernel and `Options::check` must both name the argument, and say `text`.
  void expect_stop(const Call& call, const std::string& argument, const std::string& text) {
    expect_stop(resolve(call), argument, text);
  }

  void expect_stop(const Problem& problem, const std::string& argument, const std::string& text) {
    EXPECT_TRUE(fails_with([&] { check_indices_on_gpu(driver(), problem, stream().get()); },
                           {argument + ": " + text}));
    expect_assertion([&] { launch(problem, {}, 64); }, argument + ": .*`" + text);
  }

  Tensor zeros(const Extents& shape) {
    return upload(DType::fp32, shape, std::vector(elements_of(shape), 0.0));
  }

  /// Four tokens of two pairs, under a table of six rows.
  Call rotation(const Positions& positions) {
    const Tensor x = zeros({4, 1, 4});
    return {
        .tensors = {{x, x}}, .coefficients = angle_table(zeros({6, 2})), .positions = positions};
  }

  /// Into a cache of three pages of two rows.
  Call cached(const std::vector<std::int64_t>& slots, const Pages& pages = {}) {
    Call call = rotation({});
    call.tensors[0] = {.input = zeros({4, 1, 4}), .output = zeros({3, 2, 1, 4}), .to_slots = true};
    call.slots = indices({4}, slots);
    call.pages = pages;
    return call;
  }

  /// In place, in a cache of three pages of two rows.
  Shift shift_of(const std::vector<std::int64_t>& slots) {
    return {.layers = {{zeros({3, 2, 1, 4})}},
            .frequencies = zeros({2}),
            .by = {1},
            .slots = indices({std::ssize(slots)}, slots)};
  }

  Problem last_pass(const Shift& shift) {
    return resolve_shift(shift, zeros({static_cast<std::int64_t>(workspace_size(shift))})).back();
  }

  void spoil_random_calls(std::uint32_t quarter) {
    int stopped = 0;
    for (std::uint32_t seed = quarter; seed < count_seeds(); seed += 4) {
      std::mt19937 random(seed);
      Workload workload = RandomWorkload(seed).workload;
      for (int round = 0; round < 3; ++round, workload.scramble += 1000) {
        SCOPED_TRACE(testing::Message() << "seed " << seed << ", round " << round);
        Sample sample(workload);
        if (spoil(sample, random) && stops_or_is_right(sample, knobs_of(seed))) ++stopped;
      }
    }
    EXPECT_GT(stopped, 0);
    RecordProperty("stopped", stopped);
  }

 private:
  /// Gives one index another value. False for a call that has none.
  static bool spoil(Sample& sample, std::mt19937& random) {
    std::vector<Tensor> lists;
    for_each_buffer(sample.invocation.call, sample.invocation.gradients, [&](Tensor& tensor) {
      if (kIndexTypes.has(tensor.dtype)) lists.push_back(tensor);
    });
    if (lists.empty()) return false;
    const Tensor& list = lists[random() % lists.size()];
    constexpr std::array<std::int64_t, 8> kValues{
        -1, -20, 1000, kMaxTokens, -kMaxTokens, (1LL << 32) + 1, kHighest, kLowest};
    // Frequencies take any position, but are accurate only up to about 2^32.
    const bool unbounded =
        sample.invocation.call.coefficients.kind == Coefficients::Kind::frequencies;
    const std::int64_t value = kValues[random() % (list.dtype == DType::int32 ? 5
                                                   : unbounded                ? 6
                                                                              : 8)];
    const std::int64_t nth = static_cast<std::int64_t>(random()) % elements_of(list.shape);
    std::memcpy(static_cast<char*>(list.data) + nth * size_of(list.dtype), &value,
                size_of(list.dtype));
    return true;
  }

  /// Returns whether the call stopped.
  bool stops_or_is_right(const Sample& sample, Knobs knobs) {
    const Staging staging(stream(), sample, 0);
    const auto resolves = [](const Invocation& invocation) {
      return !fails_with([&] { static_cast<void>(invocation.problem()); }, {});
    };
    if (!resolves(staging.invocation())) return true;
    const Problem problem = staging.invocation().problem();
    const auto run = [&] { launch(problem, knobs, kDefaultBlockSize); };
    // The host holds a shard's whole grid to the table, and a kernel only its own tokens.
    if (!resolves(sample.invocation) && problem.placement.shard.partial) return false;
    if (fails_with([&] { check_indices_on_host(sample.invocation.problem()); }, {})) {
      expect_assertion(run, "Assertion `.* but ");
      return true;
    }
    if (testing::internal::InDeathTestChild()) return false;  // It is here for a later call.
    run();
    const Problem on_host = sample.invocation.problem();
    for (std::int64_t i = 0; i < on_host.batch * on_host.tokens; ++i)
      EXPECT_TRUE(is_rotated_or_marked(on_host, i / on_host.tokens, i % on_host.tokens)) << i;
    const Verdict verdict = judge(sample, staging.download());
    EXPECT_TRUE(verdict.passed()) << verdict.first_fault;
    return false;
  }

  static bool is_rotated_or_marked(const Problem& problem, std::int64_t sample,
                                   std::int64_t token) {
    const std::optional<Coordinates> at = locate(problem, sample, token);
    return !at || table_covers(problem, *at) || std::ranges::count(*at, -1.0) != 0 ||
           (problem.operation.slots &&
            cache_row(problem, problem.slots, problem.cached, sample, token) < 0);
  }

  TemporaryDirectory left_;
};

TEST_P(Misses, PositionsPastTheTableStop) {
  for (const std::int64_t id : {6L, -2L, (1L << 32) + 1}) {
    expect_stop(rotation(Ids{indices({4}, {0, -1, id, 5})}), "positions",
                fmt::format("token 2 of sample 0 is at position {}, but the table has 6 rows", id));
  }
  expect_stop(rotation(Linear{0, indices({1}, {3})}), "offset",
              "token 3 of sample 0 is at position 6, but the table has 6 rows");
  expect_stop(rotation(Packed{indices({3}, {0, 1, 4}), 0, indices({2}, {5, 4})}), "cu_seqlens",
              "token 3 of sample 0 is at position 6, but the table has 6 rows");
}

TEST_P(Misses, CuSeqlensMustAscendFromZeroWithinTheTokens) {
  const auto packed = [&](const std::vector<std::int64_t>& bounds) {
    return rotation(Packed{indices({std::ssize(bounds)}, bounds)});
  };
  expect_stop(packed({2, 2}), "cu_seqlens", "entry 0 is 2, but must be 0 to 0");
  expect_stop(packed({0, 3, 1, 4}), "cu_seqlens", "entry 2 is 1, but must be 3 to 4");
  std::vector<std::int64_t> many(200);
  many.back() = 5;
  expect_stop(packed(many), "cu_seqlens", "entry 199 is 5, but must be 0 to 4");
  Call uneven = packed({0, 2, 4});
  uneven.shard.context_size = 2;
  expect_stop(uneven, "cu_seqlens", "entry 1 is 2, but context parallelism needs a multiple of 4");
}

TEST_P(Misses, GridsOnTheDeviceMustFitTheTokensAndTheTable) {
  const auto on = [&](const Grid& grid) {
    Call call = rotation(grid);
    call.split = {1, 1};
    return call;
  };
  expect_stop(on({.sample_sizes = indices({1, 2}, {2, -2})}), "grid", "axis 1 has the size -2");
  expect_stop(on({.sample_sizes = indices({1, 2}, {2, 3})}), "grid",
              "sample 0 has 6 cells, but the tensors have 4 tokens");
  for (const auto [start, position] : {std::array{6, 6}, {-1, -1}}) {
    expect_stop(
        on({.sizes = {1, 1}, .start_frames = indices({1}, {start})}), "grid",
        fmt::format("token 0 of sample 0 is at position {}, but the table has 6", position));
  }
}

TEST_P(Misses, SlotsAndPagesPastTheCacheStop) {
  expect_stop(cached({0, -1, 6, 5}), "slots",
              "token 2 of sample 0 has slot 6, but the cache has 6 rows");
  const Tensor table = indices({1, 2}, {2, 0});
  expect_stop(cached({0, 1, 4, 3}, {table}), "slots",
              "token 2 of sample 0 has slot 4, but the pages of its sequence have 4 rows");
  expect_stop(cached({0, 1, 2, -1}, {indices({1, 2}, {2, 3})}), "page_table",
              "entry 1 of sequence 0 is page 3, but the cache has 3 pages");
  expect_stop(cached({0, 1, 2, 3}, {.table = table, .sequences = indices({4}, {0, 1, 0, 0})}),
              "sequence_ids", "token 1 of sample 0 is in sequence 1, but the page table has 1");
  expect_stop(cached({0, 1, 2, 3}, {indices({2}, {2, 0}), indices({2}, {0, 3})}), "page_bounds",
              "sequence 0 has the entries 0 to 3, but the page table has 2 entries");
}

TEST_P(Misses, AShiftStopsAtEitherSlotPastItsCache) {
  const auto into_two_pages = [&](const std::vector<std::int64_t>& slots,
                                  const std::vector<std::int64_t>& out_slots) {
    Shift shift = shift_of(slots);
    shift.layers[0].out = zeros({2, 2, 1, 4});
    shift.out_slots = indices({3}, out_slots);
    return last_pass(shift);
  };
  expect_stop(into_two_pages({5, -1, 6}, {0, 99, 1}), "slots",
              "token 2 of sample 0 has slot 6, but the cache has 6 rows");
  expect_stop(into_two_pages({5, -1, 4}, {0, 99, 4}), "out_slots",
              "token 2 of sample 0 has slot 4, but the cache has 4 rows");
}

TEST_P(Misses, AShiftInPlaceStopsAtARowThatIsListedTwice) {
  std::vector<std::int64_t> far_apart(300, -1);
  far_apart.front() = far_apart.back() = 4;
  expect_stop(last_pass(shift_of(far_apart)), "slots", "row 4 of the cache is listed twice");
  // Two sequences share their first page.
  Shift shared = shift_of({1, 2, 1});
  shared.pages = {.table = indices({2, 2}, {2, 0, 2, 1}), .sequences = indices({3}, {0, 0, 1})};
  expect_stop(last_pass(shared), "slots", "row 5 of the cache is listed twice");
}

TEST_P(Misses, AShiftStopsAtARowThatWouldTakeTwoResults) {
  Shift merging = shift_of({0, 1, 2});
  merging.out_slots = indices({3}, {3, 4, 3});
  expect_stop(last_pass(merging), "out_slots", "row 3 of the cache would take two results");
  Shift parting = shift_of({2, 1, 2});
  parting.out_slots = parting.slots;
  parting.by = {};
  parting.by_row = indices({3}, {5, 5, 6});
  expect_stop(last_pass(parting), "out_slots", "row 2 of the cache would take two results");
}

TEST_P(Misses, AShiftGoesOnWhateverItsWorkspaceHeld) {
  const Tensor workspace = zeros({256});
  for (std::uint32_t stale = 0; stale < 5; ++stale) {
    overwrite(workspace, std::vector(256, stale));
    Shift shift = shift_of({2, -1, 0, -1});
    run_shift(engine(), shift, workspace, stream().get());
    // A row may be listed twice where that is sure to give one result.
    shift.slots = shift.out_slots = indices({4}, {2, 1, 2, 2});
    overwrite(shift.layers[0].keys, std::vector(24, 1.0F));
    shift.frequencies = upload(DType::fp32, {2}, {0.5, 0.5});
    run_shift(engine(), shift, workspace, stream().get());
    EXPECT_NEAR(download(shift.layers[0].keys, 24)[8], std::cos(0.5) - std::sin(0.5), 1e-6);
  }
}

TEST_P(Misses, AReplayOfAGraphStops) {
  const Tensor ids = indices({4}, {0, 1, 2, 3});
  const Call call = rotation(Ids{ids});
  const auto replay = [&] {
    CUgraph graph = nullptr;
    CUgraphExec executable = nullptr;
    driver().begin_capture(stream().get(), CU_STREAM_CAPTURE_MODE_GLOBAL);
    apply(call);
    driver().end_capture(stream().get(), &graph);
    driver().instantiate_graph(&executable, graph, 0);
    driver().launch_graph(executable, stream().get());
    overwrite(ids, std::vector<std::int64_t>{0, 1, 2, kLowest});
    driver().launch_graph(executable, stream().get());
  };
  expect_assertion(replay, "positions: .*position -9223372036854775808, but");
}

// Each new process repeats the test so far, so the seeds are dealt to several.
TEST_P(Misses, OneSpoiledIndexStopsTheCallOrMarksPadding0) { spoil_random_calls(0); }
TEST_P(Misses, OneSpoiledIndexStopsTheCallOrMarksPadding1) { spoil_random_calls(1); }
TEST_P(Misses, OneSpoiledIndexStopsTheCallOrMarksPadding2) { spoil_random_calls(2); }
TEST_P(Misses, OneSpoiledIndexStopsTheCallOrMarksPadding3) { spoil_random_calls(3); }

ROPEJIT_ON_BOTH_BACKENDS(Misses);

}  // namespace
}  // namespace ropejit::test
