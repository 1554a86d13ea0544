#include "measure/sweep.hpp"

#include <fmt/format.h>

#include <numeric>

#include "base/arithmetic.hpp"
#include "base/dtype.hpp"
#include "base/text.hpp"
#include "generator/name.hpp"

namespace ropejit {
namespace {

constexpr std::int64_t kUsualBytes = 100'000'000;
constexpr double kWorstRatio = 0.90;

class Sweep {
 public:
  /// `kernel` is an operation's name without its width. Tokens are set so that `bytes` are moved.
  static Workload make(std::string name, const std::string& kernel,
                       std::vector<std::int64_t> heads = {32, 8}, std::int64_t batch = 1,
                       std::int64_t bytes = kUsualBytes) {
    Workload workload{.name = std::move(name),
                      .operation = parse_operation(kernel + "-w1"),
                      .batch = batch,
                      .heads = std::move(heads),
                      .target = kWorstRatio};
    Operation& operation = workload.operation;
    operation.width = static_cast<std::uint8_t>(widest_access(operation));
    const std::int64_t all_heads =
        std::accumulate(workload.heads.begin(), workload.heads.end(), std::int64_t{0});
    const std::int64_t element =
        size_of(operation.tensors[0].input) + size_of(operation.tensors[0].output);
    workload.tokens =
        ceil_div(bytes, batch * all_heads * operation.widest_window().head_dim * element);
    workload.count_table = all_heads <= 8;
    return workload;
  }

  void add(Workload workload) { workloads.push_back(std::move(workload)); }

  void add_both_ways(Workload workload) {
    add(workload);
    workload.name += "/backward";
    workload.operation.conjugate = true;
    for (TensorSpec& tensor : workload.operation.tensors) std::swap(tensor.input, tensor.output);
    add(workload);
  }

  std::vector<Workload> workloads;
};

std::string plain(int head_dim, std::string_view pairing, std::string_view window = "") {
  return fmt::format("d{}{}-{}-bf16-linear-cos_sin.bf16", head_dim, window, pairing);
}

void sweep_shapes(Sweep& sweep, std::string_view pairing) {
  for (const int head_dim : {32, 64, 72, 80, 96, 120, 128, 192, 256, 512}) {
    sweep.add_both_ways(
        Sweep::make(fmt::format("head_dim/{}-{}", head_dim, pairing), plain(head_dim, pairing)));
  }
  for (const int heads : {1, 2, 3, 4, 5, 8, 12, 28, 64, 128}) {
    sweep.add_both_ways(
        Sweep::make(fmt::format("heads/{}-{}", heads, pairing), plain(128, pairing), {heads}));
  }
  for (const auto& [head_dim, window] : {std::pair{64, "-r16"},
                                         {80, "-r20"},
                                         {80, "-r32"},
                                         {96, "-r24"},
                                         {128, "-r64"},
                                         {128, "-r96"},
                                         {192, "-r64-o128"},
                                         {256, "-r64"}}) {
    sweep.add_both_ways(Sweep::make(fmt::format("window/{}{}-{}", head_dim, window, pairing),
                                    plain(head_dim, pairing, window)));
  }
}

void sweep_layouts(Sweep& sweep, std::string_view pairing) {
  for (const int head_dim : {64, 128}) {
    const auto variant = [&](const char* name, std::vector<std::int64_t> heads = {32, 8},
                             std::int64_t bytes = kUsualBytes) {
      return Sweep::make(fmt::format("layout/{}-{}-{}", name, head_dim, pairing),
                         plain(head_dim, pairing), std::move(heads), 4, bytes);
    };
    for (const auto& [name, layout] : {std::pair{"bhsd", Layout::bhsd}, {"sbhd", Layout::sbhd}}) {
      Workload workload = variant(name);
      workload.layout = layout;
      sweep.add_both_ways(workload);
    }
    Workload fused = variant("fused-qkv", {32, 8, 8});
    fused.fused = true;
    fused.copied = 1;
    sweep.add_both_ways(fused);
    fused.name = variant("fused-qkv-in-place").name;
    fused.in_place = true;
    sweep.add_both_ways(fused);
    sweep.add_both_ways(variant("25MB", {32, 8}, kUsualBytes / 4));
  }
  Workload misaligned =
      Sweep::make(fmt::format("misaligned/shifted-{}", pairing), plain(128, pairing));
  misaligned.target = 0.6;
  misaligned.shift = 1;
  sweep.add_both_ways(misaligned);
  misaligned = Sweep::make(fmt::format("misaligned/46-{}", pairing), plain(46, pairing));
  misaligned.target = 0.6;
  sweep.add_both_ways(misaligned);
}

void sweep_types(Sweep& sweep, std::string_view pairing) {
  for (const char* types : {"fp16", "fp32", "bf16_to_fp32", "fp16_to_fp32"}) {
    sweep.add_both_ways(Sweep::make(fmt::format("dtype/{}-{}", types, pairing),
                                    fmt::format("d128-{}-{}-linear-cos_sin.fp32", pairing, types)));
  }
  for (const char* table :
       {"linear-cos_sin.fp16", "linear-cos_sin.fp32", "linear-cos_sin.fp64",
        "linear-cos_sin.bf16-per_channel", "linear-cos_sin.fp32-per_channel", "linear-complex.fp32",
        "linear-complex.fp64", "linear-angles.fp32", "linear-matrices.fp32",
        "linear-frequencies.fp64", "ids-cos_sin.fp32", "ids-robin24.20.20-cos_sin.bf16",
        "ids-robin24.20.20-frequencies.fp64", "grid-split22.21.21-complex.fp32"}) {
    sweep.add_both_ways(Sweep::make(fmt::format("table/{}-{}", table, pairing),
                                    fmt::format("d128-{}-bf16-{}", pairing, table)));
  }
}

void sweep_fusions(Sweep& sweep) {
  Workload widened = workload_named("wan-shard");
  widened.name = "fusion/wan-shard-fp32";
  for (TensorSpec& tensor : widened.operation.tensors) tensor.output = DType::fp32;
  widened.operation.width = 4;
  widened.target = kWorstRatio;
  sweep.add(widened);
  Workload sum = Sweep::make("fusion/split-qkv-backward",
                             "d128-half-conj-bf16-linear-angles.fp32-per_channel-sum", {32, 32, 32},
                             2, 2 * kUsualBytes);
  sum.fan = 4;
  sum.copied = 1;
  sum.layout = Layout::sbhd;
  sweep.add(sum);
  for (const auto& [name, types] :
       {std::pair{"paged", "bf16"}, {"paged-fp8", "bf16.bf16_to_e4m3"}}) {
    Workload paged =
        Sweep::make(fmt::format("fusion/{}", name),
                    fmt::format("d128-half-{}-ids-cos_sin.bf16-slots", types), {32, 8, 8});
    paged.copied = 1;
    sweep.add(paged);
  }
}

struct NormCase {
  const char* channels;
  std::vector<std::int64_t> heads;
  const char* weight = "bf16";
  std::int64_t tokens = 0;  ///< 0: as many as move the usual bytes.
};

/// As `patch` calls them: a column per channel, in bf16 from transformers and fp32 from diffusers.
void add_norms(Sweep& sweep, std::string_view scope, const std::vector<NormCase>& cases) {
  for (const NormCase& each : cases) {
    const bool half_split = std::string_view(each.channels).ends_with("half");
    Workload workload = Sweep::make(
        fmt::format("norm/{}-{}-{}-by-{}{}", scope, each.channels, fmt::join(each.heads, "+"),
                    each.weight, each.tokens == 0 ? "" : fmt::format("-{}-tokens", each.tokens)),
        fmt::format("{}-bf16_by_{}-linear-cos_sin.{}-per_channel-{}_norm", each.channels,
                    each.weight, half_split ? "bf16" : "fp32", scope),
        each.heads);
    const bool large = each.tokens == 0 || each.tokens >= workload.tokens;
    if (each.tokens != 0) workload.tokens = each.tokens;
    workload.target = large ? kWorstRatio : 0.0;
    sweep.add(workload);
    workload.name += "/backward";
    workload.operation = backward_of(workload.operation).value();
    workload.target = large ? 0.80 : 0.0;
    sweep.add(workload);
  }
}

void sweep_norms(Sweep& sweep) {
  add_norms(sweep, "head",
            {{"d128-half", {16, 8}},  // Qwen3
             {"d128-half", {64, 4}},
             {"d128-half", {12, 2}},
             {"d128-half", {40, 8}, "fp32"},
             {"d128-half", {32, 8}, "bf16", 256},
             {"d128-half", {32, 8}, "bf16", 2048},
             {"d128-half", {32, 8}, "bf16", 32768},
             {"d128-half", {1}},
             {"d128-half", {128, 128}},
             {"d128-r64-half", {96, 8}},  // GLM-4.5
             {"d256-half", {4, 1}},       // Gemma 3
             {"d256-r64-half", {16, 2}},  // Qwen3-Next
             {"d512-half", {8, 2}},
             {"d64-half", {32, 8}},  // LFM2
             {"d72-half", {16, 16}},
             {"d80-half", {32, 8}},
             {"d80-r32-half", {32, 32}},
             {"d96-half", {24, 8}},
             {"d120-half", {32, 8}},
             {"d192-half", {9, 3}},
             {"d128-interleaved", {24, 24}},  // Flux
             {"d64-interleaved", {30, 30}, "fp32"},
             {"d72-interleaved", {16, 16}},
             {"d96-interleaved", {24, 8}},   // Lumina 2
             {"d120-interleaved", {21, 7}},  // OmniGen2
             {"d512-interleaved", {16, 1}}});
  add_norms(sweep, "token",
            {{"d128-half", {32, 32}},  // OLMo 2
             {"d128-half", {40, 8}},
             {"d128-half", {16, 16}, "fp32"},
             {"d128-half", {128, 8}},
             {"d128-r64-half", {48, 8}},  // MiniMax-M2
             {"d64-half", {14, 2}},
             {"d72-half", {16, 16}},
             {"d80-half", {32, 8}},
             {"d256-half", {7, 1}},
             {"d128-interleaved", {12, 12}},  // Wan
             {"d128-interleaved", {12, 12}, "bf16", 256},
             {"d128-interleaved", {40, 40}, "fp32"},
             {"d64-interleaved", {32, 32}},
             {"d96-interleaved", {20, 4}},
             {"d120-interleaved", {21, 7}},
             {"d512-interleaved", {1}}});
}

/// A server's step, in each of its named forms.
void sweep_steps(Sweep& sweep) {
  for (const Workload& named : named_workloads()) {
    const std::vector<std::string_view> words = split_text(named.name, '-');
    if (words[0] != "step") continue;
    for (const int tokens : {1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096}) {
      Workload step = named;
      step.name = fmt::format("step/{}{}", tokens, named.name.substr(words[0].size()));
      step.tokens = tokens;
      step.target = tokens < 1024 ? 0.0 : named.name == "step" ? 0.94 : kWorstRatio;
      sweep.add(step);
    }
  }
}

}  // namespace

std::vector<Workload> sweep_workloads() {
  Sweep sweep;
  for (const std::string_view pairing : {"half", "interleaved"}) {
    sweep_shapes(sweep, pairing);
    sweep_layouts(sweep, pairing);
    sweep_types(sweep, pairing);
  }
  for (const int sequences : {1, 16, 256, 4096}) {
    Workload packed =
        Sweep::make(fmt::format("packed/{}", sequences), "d128-half-bf16-packed-cos_sin.bf16");
    packed.sequences = sequences;
    sweep.add_both_ways(packed);
  }
  sweep_fusions(sweep);
  sweep_norms(sweep);
  sweep_steps(sweep);
  for (const char* name : {"decode", "llama-prefill"}) {
    for (const int tokens : {1, 4, 16, 64, 128, 256}) {
      Workload few = workload_named(name);
      few.name = fmt::format("tokens/{}-{}", tokens, few.in_place ? "in-place" : "out-of-place");
      few.batch = 1;
      few.tokens = tokens;
      few.target = tokens < 16 ? 0.0 : workload_named("decode").target;  // Fewer are all latency.
      sweep.add(few);
    }
  }
  for (const int times : {1, 3, 10}) {
    Workload video = workload_named("wan-720p");
    video.name = fmt::format("scale/wan-720p-x{}", times);
    video.tokens *= times;
    video.grid[0] *= times;
    sweep.add(video);
  }
  return std::move(sweep.workloads);
}

}  // namespace ropejit
