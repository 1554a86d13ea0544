#include <sanitizer/asan_interface.h>

#include "generator/name.hpp"
#include "measure/maker.hpp"
#include "runtime/shift.hpp"
#include "runtime/tune/rehearsal.hpp"
#include "tests/kernels/on_device.hpp"
#include "tests/support/random_workload.hpp"

namespace ropejit::test {
namespace {

using With = RandomWorkload::With;

class Combinations : public OnDevice {
 protected:
  /// Runs with any knobs, under the watch of the sanitizers, and holds the result to fp64.
  Results run_and_judge(const Sample& sample, Knobs knobs, int block_size,
                        std::int64_t max_threads = Launches::kMaxThreads) {
    const Staging staging(stream(), sample, 0);
    const Problem problem = staging.invocation().problem();
    SCOPED_TRACE(name_of(Spec{make_plan(problem).operation, knobs}));
    if (!on_gpu()) poison_gaps(sample, staging, problem);
    launch(problem, knobs, block_size, max_threads);
    for (std::size_t i = 0; i < sample.buffers.size() && !on_gpu(); ++i) {
      if (staging.address(i) != nullptr)
        ASAN_UNPOISON_MEMORY_REGION(staging.address(i), sample.buffers[i].bytes.size());
    }
    Results results = staging.download();
    const Verdict verdict = judge(sample, results);
    EXPECT_TRUE(verdict.passed()) << verdict.wrong << " wrong; " << verdict.first_fault;
    judged_ += verdict.elements;
    return results;
  }

  /// A tuning trial of the sample, which must stay inside its scratch memory.
  void rehearse(const Sample& sample, Knobs knobs) {
    const Staging staging(stream(), sample, 0);
    const Problem problem = staging.invocation().problem();
    const Plan plan = make_plan(problem);
    const Rehearsal rehearsal(stream(), problem, plan.regime.order);
    const Launcher launcher{&engine().gpu_side().kernels.get({plan.operation, knobs}, gpu())};
    launcher.run(driver(), gpu(), rehearsal.at(5), plan, stream().get());
    stream().wait();
  }

  /// One of `parts` parts of the seeds, so that CTest can run them side by side.
  void run_random(std::uint32_t part, std::uint32_t parts = 4, With with = With::any) {
    for (std::uint32_t seed = part; seed < count_seeds(); seed += parts) {
      SCOPED_TRACE(seed);
      Workload workload = RandomWorkload(seed, with).workload;
      const Knobs knobs = knobs_of(seed);
      // Compiling is the slow part, so each kernel sees several sets of data and launch options.
      for (int round = 0; round < 3; ++round, workload.scramble += 1000) {
        try {
          const Sample sample(workload);
          const Load load = make_plan(sample.invocation.problem()).regime.load();
          Knobs own = knobs;
          own.small = seed % 3 == 0 && load.plain &&
                      schedule_of(workload.operation).takes_any_heads_per_thread();
          run_and_judge(sample, own, kBlockSizes[(seed + round) % kBlockSizes.size()],
                        round == 2 ? 1500 : Launches::kMaxThreads);
          if (round == 0) rehearse(sample, own);
        } catch (const Error& error) {
          const bool too_wide = std::strstr(error.what(), "takes at most") != nullptr;
          if (with == With::any || !too_wide) throw;
        }
      }
    }
    EXPECT_GT(judged_, 0);
  }

  static Workload scrambled(const char* kernel, std::vector<std::int64_t> heads,
                            std::int64_t tokens) {
    return {.operation = parse_operation(kernel),
            .tokens = tokens,
            .heads = std::move(heads),
            .scramble = 5};
  }

 private:
  /// Makes ASan report even a read between the elements of a strided tensor.
  static void poison_gaps(const Sample& sample, const Staging& staging, const Problem& problem) {
    std::vector<std::pair<View, std::int64_t>> views;
    for (Task task : problem.tasks) {
      if (task.from_slots) {
        task.input.batch = problem.source_cache.pages;
        task.input.tokens = problem.source_cache.page_rows;
      }
      for (const View& view : {task.input, task.output, task.saved})
        views.emplace_back(view, task.head_dim());
    }
    for (const auto& [view, head_dim] : views) {
      for (std::size_t i = 0; i < sample.buffers.size(); ++i) {
        const char* begin = staging.address(i);
        const std::size_t size = sample.buffers[i].bytes.size();
        if (begin != nullptr && begin <= view.data && view.data < begin + size)
          ASAN_POISON_MEMORY_REGION(begin, size);
      }
    }
    for (const auto& [view, head_dim] : views) {
      for (std::int64_t i = 0; i < view.batch * view.tokens * view.heads; ++i) {
        const char* head =
            view.head(i / view.heads / view.tokens, i / view.heads % view.tokens, i % view.heads);
        for (int c = 0; c < head_dim; ++c) {
          [[maybe_unused]] const char* element = head + c * view.channel_stride;
          ASAN_UNPOISON_MEMORY_REGION(element, size_of(view.dtype));
        }
      }
    }
  }

  std::int64_t judged_ = 0;
};

TEST_P(Combinations, RandomOnesMeetTheBound0) { run_random(0); }
TEST_P(Combinations, RandomOnesMeetTheBound1) { run_random(1); }
TEST_P(Combinations, RandomOnesMeetTheBound2) { run_random(2); }
TEST_P(Combinations, RandomOnesMeetTheBound3) { run_random(3); }
TEST_P(Combinations, RandomOnesWithHadamardMeetTheBound0) { run_random(0, 2, With::hadamard); }
TEST_P(Combinations, RandomOnesWithHadamardMeetTheBound1) { run_random(1, 2, With::hadamard); }
TEST_P(Combinations, RandomShiftsMeetTheBound0) { run_random(0, 2, With::shift); }
TEST_P(Combinations, RandomShiftsMeetTheBound1) { run_random(1, 2, With::shift); }

TEST_P(Combinations, NamedWorkloadsRunTheKernelThatTheyName) {
  for (Workload workload : named_workloads()) {
    SCOPED_TRACE(workload.name);
    const Knobs knobs = default_variants(workload.operation)[0].knobs;
    workload.tokens = 5;
    workload.table_rows = 0;
    const Sample sample(workload);
    EXPECT_EQ(name_of(make_plan(Staging(stream(), sample, 0).invocation().problem()).operation),
              name_of(workload.operation));
    run_and_judge(sample, knobs, kDefaultBlockSize);
  }
}

TEST_P(Combinations, EveryCandidateIsCompleteAndHasTheSameBits) {
  for (const char* kernel : {"d80-half-bf16-linear-cos_sin.fp32-w8",
                             "d72-half-bf16_by_bf16-linear-cos_sin.bf16-head_norm-w4",
                             "d80-interleaved-fp32_by_fp32-linear-complex.fp32-token_norm-w4"}) {
    const Workload workload = scrambled(kernel, {7, 3}, 17);
    const Sample sample(workload);
    const Load load{1, 8};
    const Knobs usual = default_knobs(workload.operation, load);
    const Results first = run_and_judge(sample, usual, kDefaultBlockSize);
    for (Knobs knobs : {Knobs{4, CacheHints::stream_loads}, Knobs{8, CacheHints::stream_both}}) {
      if (!keeps_bits({workload.operation, knobs}, load))
        knobs.heads_per_thread = usual.heads_per_thread;
      for (const int block_size : kBlockSizes)
        EXPECT_TRUE(run_and_judge(sample, knobs, block_size) == first) << kernel << block_size;
    }
  }
}

TEST_P(Combinations, DynamicScalesMeetTheBound) {
  for (const char* kernel :
       {"d96-r32-o16-half-bf16.bf16_to_int8_scales_3-ids-cos_sin.fp32-slots-page_table-w8",
        "d192.512-r64.0-o128.0-interleaved_to_half-fp16.fp16_to_e4m3_scales_4-ids-angles.fp32-w8",
        "d96-half-bf16.bf16_to_e4m3_scales_6-linear-cos_sin.fp32-w8",
        "d512-interleaved-bf16_to_int8_scales_4-linear-cos_sin.fp32-w8",
        "d64-half-bf16_to_e5m2_by_bf16_scales_2-linear-cos_sin.fp32-write_back-token_norm-w8",
        ("d80-interleaved-bf16_by_bf16.bf16_to_e4m3_by_bf16_scales_1-linear-cos_sin.fp32-"
         "two_passes-head_norm-w8")}) {
    Workload workload = scrambled(kernel, {6, 4, 2}, 9);
    workload.batch = 2;
    workload.copied = 1;
    for (int round = 0; round < 4; ++round, ++workload.scramble)
      run_and_judge(Sample(workload), {3}, 128, round == 3 ? 500 : Launches::kMaxThreads);
  }
}

TEST_P(Combinations, AShiftOntoItsOwnRowsIsAGatherAndThenAScatter) {
  for (const char* kernel :
       {"d64-r32-half-bf16-ids-frequencies.fp64-slots-shift-w8",
        "d64-r16-half-e4m3_scales_2-ids-frequencies.fp64-slots-page_table-shift-w8",
        "d32-interleaved-int8_scales_1_hadamard_after-ids-frequencies.fp64-slots-shift-w8"}) {
    Workload workload = scrambled(kernel, {3, 3, 3}, on_gpu() ? 3000 : 30);
    workload.batch = 2;
    workload.copied = 1;
    workload.in_place = true;
    workload.scramble = 0;
    Sample sample(workload);
    // Each row goes to the slot of another that moves. The judge reads all rows from before the
    // run.
    Shift& shift = *sample.invocation.shift;
    shift.out_slots = advanced(shift.slots, workload.tokens - 1);
    shift.out_slots.strides[1] = -1;
    const Staging staging(stream(), sample, 0);
    const Invocation& staged = staging.invocation();
    run_shift(engine(), *staged.shift, staged.workspace, stream().get());
    const Verdict verdict = judge(sample, staging.download());
    EXPECT_TRUE(verdict.passed()) << kernel << ": " << verdict.first_fault;
  }
}

TEST_P(Combinations, LongCallsPrefetchOnlyTheirOwnTensors) {
  const Sample sample(scrambled("d200-r36-o164-half-bf16-linear-cos_sin.bf16-w2", {5, 2}, 40));
  run_and_judge(sample, {4}, kDefaultBlockSize);
  // A wide head asks for rows of the table too, which here ends with the tokens.
  Workload wide = scrambled("d512-half-bf16_by_bf16-linear-cos_sin.fp32-head_norm-w8", {2}, 60);
  wide.scramble = 0;
  run_and_judge(Sample(wide), {4}, kDefaultBlockSize);
}

TEST_P(Combinations, PackedTokensFindTheirSequenceAmongMany) {
  Workload workload = scrambled("d2-half-fp32-packed-cos_sin.fp32-w1", {1}, 700);
  for (const int sequences : {7, 8, 9, 63, 64, 65, 513, 4096}) {
    workload.sequences = sequences;
    ++workload.scramble;
    run_and_judge(Sample(workload), {}, kDefaultBlockSize);
  }
}

TEST_P(Combinations, NormAcrossMoreHeadsThanABlockHolds) {
  const Sample forward(
      scrambled("d128-interleaved-fp32_by_fp32-linear-cos_sin.fp32-token_norm-w4", {101, 3}, 2));
  run_and_judge(forward, {1}, kDefaultBlockSize);
  // 101 * 128 sums do not fit in shared memory either. The small thread limit takes two launches.
  Workload backward = scrambled(
      "d128-interleaved-conj-fp32_by_fp32-linear-cos_sin.fp32-token_norm-backward-w4", {101, 3}, 9);
  backward.scramble = 0;
  run_and_judge(Sample(backward), {1}, kDefaultBlockSize, 6000);
}

TEST_P(Combinations, NormsOfAwkwardSizesMeetTheBoundBothWays) {
  const std::vector<std::pair<const char*, std::vector<std::int64_t>>> cases{
      {"d544-r64-o480-interleaved-bf16_by_bf16-linear-cos_sin.fp32-head_norm-w8", {3, 1}},
      {"d120-interleaved-bf16_by_fp32-linear-cos_sin.fp32-token_norm-w8", {21, 2}},
      {"d128-half-bf16_by_bf16-linear-cos_sin.bf16-token_norm-w8", {128, 8}}};
  for (const auto& [kernel, heads] : cases) {
    Workload workload = scrambled(kernel, heads, 7);
    workload.scramble = 0;
    for (const Operation& operation : {workload.operation, *backward_of(workload.operation)}) {
      workload.operation = operation;
      run_and_judge(Sample(workload), default_variants(operation)[0].knobs, kDefaultBlockSize,
                    2000);
    }
  }
}

TEST_P(Combinations, WeightGradientsHaveTheSameBitsOnEveryRun) {
  for (const char* name : {"qwen3-norm-backward", "wan-qkv-norm-backward"}) {
    Workload workload = workload_named(name);
    workload.tokens = on_gpu() ? 3000 : 12;
    workload.table_rows = 0;
    const Sample sample(workload);
    const Knobs knobs = default_variants(workload.operation)[0].knobs;
    EXPECT_TRUE(run_and_judge(sample, knobs, kDefaultBlockSize) ==
                run_and_judge(sample, knobs, kDefaultBlockSize));
  }
}

ROPEJIT_ON_BOTH_BACKENDS(Combinations);

}  // namespace
}  // namespace ropejit::test
