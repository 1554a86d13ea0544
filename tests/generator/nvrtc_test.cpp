// The real NVRTC, which needs no GPU.

#include "runtime/cuda/nvrtc.hpp"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <future>
#include <map>
#include <thread>

#include "base/dtype.hpp"
#include "base/text.hpp"
#include "generator/constants.hpp"
#include "generator/generate.hpp"
#include "generator/headers.hpp"
#include "generator/name.hpp"
#include "generator/schedule.hpp"
#include "generator/variants.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/random_workload.hpp"

namespace ropejit::test {
namespace {

constexpr std::array kArchitectures{75, 80, 89, 90, 100, 120};

const Nvrtc& real_nvrtc() {
  static const Nvrtc nvrtc({});
  return nvrtc;
}

std::vector<std::string_view> lines_with(std::string_view text, std::string_view word) {
  std::vector<std::string_view> lines = split_text(text, '\n');
  std::erase_if(lines,
                [&](std::string_view line) { return line.find(word) == std::string_view::npos; });
  return lines;
}

Compiled compile_and_check(const Spec& spec, int arch) {
  Compiled compiled = real_nvrtc().compile(generate(spec), arch, true);
  const auto ptx = std::string_view(compiled.ptx).substr(compiled.ptx.find(".entry"));
  EXPECT_TRUE(lines_with(compiled.log, "warning").empty()) << compiled.log;
  EXPECT_TRUE(lines_with(ptx, "ld.global.nc").empty());
  const std::size_t wait = ptx.find("griddepcontrol.wait");
  EXPECT_EQ(wait != std::string_view::npos, arch >= 90);
  if (arch >= 90) {
    EXPECT_LT(wait, std::min(ptx.find("ld.global"), ptx.find("st.global")));
    // Only a walk asks L2 for its first job before that, which reads no value.
    // The blocks that check the indices have a wait of their own, which may come first.
    const std::size_t last_wait = ptx.substr(0, ptx.find(".entry", 1)).rfind("griddepcontrol.wait");
    const bool walks = schedule_of(spec.operation).walks;
    EXPECT_EQ(ptx.find("prefetch.global") < (walks ? last_wait : wait), walks);
  }
  return compiled;
}

void expect_no_spills(const Compiled& compiled, int bytes_allowed = 0) {
  const auto reports = lines_with(compiled.log, "spill stores");
  EXPECT_EQ(reports.empty(), compiled.cubin.empty());
  for (const std::string_view report : reports) {
    const std::string_view before = report.substr(0, report.find(" bytes stack frame"));
    EXPECT_LE(parse_integer<int>(before.substr(before.rfind(' ') + 1)).value(), bytes_allowed)
        << report;
  }
}

TEST(RealNvrtc, WorkloadsCompileWithoutSpillsAndWithWideAccesses) {
  for (const Workload& workload : named_workloads()) {
    const Spec spec = default_variants(workload.operation)[0];
    SCOPED_TRACE(name_of(spec));
    const Compiled compiled = compile_and_check(spec, 90);
    // A walk fills all its registers, and may keep a few values of its loop on the stack.
    expect_no_spills(compiled, spec.operation.backward ? 16 : 0);
    const Lanes lanes = lanes_of(spec.operation, spec.operation.widest_window());
    const auto wide = [&](std::string_view instruction, DType dtype) {
      const auto lines = lines_with(compiled.ptx, instruction);
      return std::count_if(lines.begin(), lines.end(), [&](std::string_view line) {
        return line.find(lanes.width * size_of(dtype) < 16 ? ".v2." : ".v4.") !=
               std::string_view::npos;
      });
    };
    const int accesses = spec.knobs.heads_per_thread * lanes.parts;
    const TensorSpec& first = spec.operation.tensors[0];
    EXPECT_GE(wide("ld.global", first.input), accesses);
    EXPECT_GE(wide("st.global", first.output), accesses);
  }
}

TEST(RealNvrtc, NormsAcrossHeadsAndAlternatingAxesNeedNoLocalMemory) {
  for (const char* name :
       {"d128-interleaved-bf16_by_bf16-linear-cos_sin.fp32-per_channel-token_norm-w8",
        "d128-half-bf16_by_bf16-linear-cos_sin.bf16-per_channel-token_norm-w8",
        "d128-interleaved-bf16_by_bf16-grid-split22.21.21-frequencies.fp64-token_norm-w8",
        "d128-half-bf16-ids-robin24.20.20-cos_sin.bf16-w8",
        "d128-half-bf16_by_bf16-ids-robin24.20.20-cos_sin.fp32-head_norm-w8"}) {
    SCOPED_TRACE(name);
    expect_no_spills(compile_and_check(default_variants(parse_operation(name))[0], 90));
  }
}

TEST(RealNvrtc, EveryArchitectureTakesEveryConversion) {
  for (const int arch : kArchitectures) {
    for (const char* name :
         {"d128-interleaved-bf16-grid-split22.21.21-complex.fp64-w8",
          "d64-half-e4m3_hadamard_after-ids-frequencies.fp32-slots-shift-w8",
          "d64-half-fp16_by_bf16.fp16_to_e4m3_by_bf16-ids-frequencies.fp32-slots-head_norm-w8"}) {
      SCOPED_TRACE(testing::Message() << name << " for sm_" << arch);
      // For the norm, ptxas spills a word or two to stay at 64 registers. Without that it takes 79.
      const int bytes_allowed = std::string_view(name).ends_with("head_norm-w8") ? 8 : 0;
      expect_no_spills(compile_and_check(default_variants(parse_operation(name))[0], arch),
                       bytes_allowed);
    }
  }
}

TEST(RealNvrtc, AnglesAndFrequenciesTakeNoFp64Arithmetic) {
  const auto fp64_instructions = [](const char* name) {
    const Compiled compiled = compile_and_check(default_variants(parse_operation(name))[0], 90);
    auto lines = lines_with(compiled.ptx, ".f64");
    std::erase_if(lines, [](std::string_view line) { return line.starts_with("\t.reg"); });
    return lines.size();
  };
  for (const char* name :
       {"d128-half-bf16-ids-frequencies.fp64-w8", "d64-half-fp32-packed-frequencies.fp32-w4",
        "d128-interleaved-fp16-grid-split22.21.21-frequencies.fp64-w8",
        "d64-half-conj-bf16_by_bf16-linear-frequencies.fp64-head_norm-backward-w8",
        "d128-half-fp32-linear-angles.fp32-per_channel-w4", "d64-half-bf16-ids-angles.bf16-w8"}) {
    EXPECT_EQ(fp64_instructions(name), 0) << name;
  }
  EXPECT_GT(fp64_instructions("d64-half-bf16-linear-cos_sin.fp64-w8"), 0);
}

TEST(RealNvrtc, RandomCombinationsCompile) {
  for (std::uint32_t seed = 0; seed < 18; ++seed) {
    Operation operation = RandomWorkload(seed).workload.operation;
    operation.width = static_cast<std::uint8_t>(widest_access(operation));
    const Spec spec = default_variants(operation).back();
    SCOPED_TRACE(name_of(spec));
    compile_and_check(spec, kArchitectures[seed % kArchitectures.size()]);
  }
}

TEST(RealNvrtc, PruningChangesNoInstruction) {
  for (const char* name :
       {"d128-half-bf16-linear-cos_sin.fp32-w8-h2-keep_table",
        "d80-r32-half-fp16.fp16_to_e4m3-ids-angles.fp32-per_head-slots-w8-h1-stream_both",
        "d64-interleaved-bf16_by_fp32-grid-split12.10.10-complex.fp32-token_norm-w8-h3"}) {
    const Spec spec = parse_spec(name);
    const std::string constants = spec_header(spec);
    std::string whole;
    for (const SourceLine& line : inline_headers("kernels/forward.cuh", constants)) {
      whole.append(line.text).append("\n");
    }
    // NVRTC's order, names of registers and arithmetic on addresses vary from compile to compile.
    const auto opcodes_of = [](const std::string& source) {
      const std::string ptx = real_nvrtc().compile(source, 90).ptx;
      std::map<std::string, int> counts;
      for (const std::string_view line : lines_with(ptx, " \t"))
        ++counts[std::string(line.substr(0, line.find_first_of("% ")))];
      std::erase_if(counts, [](const auto& count) {
        return std::ranges::none_of(
            std::array{".f32", ".global", ".shared", "shfl", "bar"},
            [&](const char* kept) { return count.first.find(kept) != std::string::npos; });
      });
      return counts;
    };
    const auto expected = opcodes_of(whole);
    EXPECT_TRUE(expected.contains("\tfma.rn.f32"));
    EXPECT_EQ(opcodes_of(generate_for_compiler(spec)), expected) << name;
  }
}

TEST(RealNvrtc, NewerGpuGetsPtxAndOlderOneAnError) {
  const std::string source = generate({});
  const Compiled compiled = real_nvrtc().compile(source, 990);
  EXPECT_TRUE(compiled.cubin.empty());
  EXPECT_NE(compiled.ptx.find(".entry rope"), std::string::npos);
  EXPECT_TRUE(fails_with([&] { static_cast<void>(real_nvrtc().compile(source, 70)); },
                         {"sm_70", "sm_75"}, ErrorCode::unsupported));
}

std::atomic<int> signals_seen = 0;

/// Sends signals all through a compile. True if each reached its handler, which is then as it was.
bool signals_survive_a_compile() {
  struct sigaction action {};
  action.sa_sigaction = [](int, siginfo_t*, void*) { ++signals_seen; };
  action.sa_flags = SA_SIGINFO;
  constexpr std::array kSignals{SIGINT, SIGTERM, SIGXFSZ};
  for (const int signal : kSignals) sigaction(signal, &action, nullptr);

  std::atomic<bool> done = false;
  int sent = 0;
  std::thread sender([&] {
    while (!done) {
      std::raise(kSignals[sent++ % kSignals.size()]);
      usleep(200);
    }
  });
  const Compiled compiled = real_nvrtc().compile(generate({}), 90);
  done = true;
  sender.join();
  return !compiled.cubin.empty() && signals_seen == sent &&
         std::all_of(kSignals.begin(), kSignals.end(), [&](int signal) {
           struct sigaction now {};
           sigaction(signal, nullptr, &now);
           return now.sa_sigaction == action.sa_sigaction &&
                  (now.sa_flags & (SA_SIGINFO | SA_RESTART)) == SA_SIGINFO;
         });
}

TEST(RealNvrtc, FirstCompileLeavesSignalsToTheirOwner) {
  // A new process, in which no compile came before.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(_exit(signals_survive_a_compile() ? 0 : 1), testing::ExitedWithCode(0), "");
}

TEST(RealNvrtc, CompileLeavesTheStackLimitAlone) {
  rlimit usual{};
  getrlimit(RLIMIT_STACK, &usual);
  const rlimit lowered{std::min<rlim_t>(usual.rlim_max / 2, 8 << 20), usual.rlim_max};
  setrlimit(RLIMIT_STACK, &lowered);
  auto compile =
      std::async(std::launch::async, [] { return real_nvrtc().compile(generate({}), 90); });
  rlimit seen = lowered;
  while (seen.rlim_cur == lowered.rlim_cur &&
         compile.wait_for(std::chrono::microseconds(200)) == std::future_status::timeout) {
    getrlimit(RLIMIT_STACK, &seen);
  }
  EXPECT_FALSE(compile.get().cubin.empty());
  EXPECT_EQ(seen.rlim_cur, lowered.rlim_cur);
  setrlimit(RLIMIT_STACK, &usual);
}

TEST(RealNvrtc, CompileErrorCarriesTheLog) {
  EXPECT_TRUE(fails_with([] { static_cast<void>(real_nvrtc().compile("#error planted", 90)); },
                         {"planted"}, ErrorCode::compile_failed));
}

}  // namespace
}  // namespace ropejit::test
