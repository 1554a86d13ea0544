#include <fmt/format.h>
#include <unistd.h>

#include <set>

#include "base/fail.hpp"
#include "cli/commands.hpp"
#include "cli/inspection.hpp"
#include "cli/kernel_options.hpp"
#include "cli/machine.hpp"
#include "cli/model_options.hpp"
#include "cli/process.hpp"
#include "cli/program.hpp"
#include "cli/spelling.hpp"
#include "cli/workload_options.hpp"
#include "generator/generate.hpp"
#include "generator/name.hpp"

namespace ropejit::cli {
namespace {

enum class Emit : std::uint8_t { cuda, ptx, cubin, sass, program };
constexpr std::array<std::string_view, 5> kEmitWords{"cuda", "ptx", "cubin", "sass", "program"};

OptionGroup program_options() { return one_shape_options("Tensors, with --emit program"); }

std::vector<Choice> inspected_kernels(const Arguments& arguments) {
  arguments.allow_one_of({"model", "kernel"});
  std::vector<Choice> choices;
  for (const ModelCall& call : chosen_model_calls(arguments)) choices.push_back({call.operation});
  if (choices.empty()) choices = chosen_kernels(arguments);
  if (arguments.has("backward")) {
    const auto forwards = static_cast<std::ptrdiff_t>(choices.size());
    add_backwards(choices);
    choices.erase(choices.begin(), choices.begin() + forwards);
  }
  return choices;
}

/// One file, with each kernel in a namespace of its own.
std::string cuda_of_all(const std::vector<Spec>& specs) {
  std::set<std::string> seen;
  std::string text;
  for (const Spec& spec : specs) {
    if (!seen.insert(name_of(spec)).second) continue;
    text += fmt::format("namespace kernel_{} {{\n{}}}\n\n", seen.size(), generate(spec));
  }
  return text;
}

std::string program_of(const Choice& choice, const Arguments& arguments) {
  return program_for(shaped_workload(choice.operation, {}, arguments), [&](const Plan& plan) {
    const Knobs knobs = choice.knobs.value_or(default_knobs(plan.operation, plan.regime.load()));
    return specs_of({plan.operation, knobs}, arguments)[0];
  });
}

std::string code_of(const Spec& spec, Emit emit, Engine& engine, int arch) {
  if (emit == Emit::cuda) return generate(spec);
  const Nvrtc& nvrtc = engine.builder().nvrtc();
  Compiled compiled = nvrtc.compile(generate(spec), arch);
  if (emit == Emit::ptx) return std::move(compiled.ptx);
  if (compiled.cubin.empty()) {
    fail(ErrorCode::unsupported, "NVRTC {} makes no machine code for sm_{}, only for sm_{}",
         nvrtc.version_text(), arch, fmt::join(nvrtc.architectures(), ", sm_"));
  }
  return emit == Emit::cubin ? compiled.cubin : disassemble(compiled.cubin, nvrtc.path());
}

/// {"128": 4, "32": 1} reads "4x128 1x32".
std::string accesses_text(const Json& by_bits) {
  std::vector<std::string> parts;
  for (const auto& entry : by_bits.items()) {
    parts.push_back(fmt::format("{}x{}", entry.value().get<int>(), entry.key()));
  }
  return fmt::format("{}", fmt::join(parts, " "));
}

void print_statistics(const std::vector<Spec>& specs, const std::vector<int>& architectures,
                      const Nvrtc& nvrtc, Style style, std::FILE* stream) {
  Json rows = Json::array();
  for (const Spec& spec : specs) {
    for (const int arch : architectures) {
      Json row{{"kernel", name_of(spec)}, {"arch", fmt::format("sm_{}", arch)}};
      row.update(kernel_statistics(nvrtc.compile(generate(spec), arch, true), entry_point(spec)));
      if (style == Style::text) {
        for (const char* key : {"loads", "stores"}) row[key] = accesses_text(row[key]);
      }
      rows.push_back(row);
    }
  }
  Table table(style,
              {{"arch", "arch"},
               {"registers", "registers", 0},
               {"spill_store_bytes", "spilled bytes", 0},
               {"stack_bytes", "stack bytes", 0},
               {"loads", "loads x bits"},
               {"stores", "stores x bits"},
               {"kernel", "kernel"}},
              stream);
  table.add_all(rows);
  table.finish({{"nvrtc", nvrtc.version_text()}}, "kernels");
}

int run_source(const Arguments& arguments) {
  limit_combinations(arguments);
  const auto emit = read_choice<Emit>("emit", arguments.text("emit").value_or("cuda"), kEmitWords);
  const std::string output = arguments.path("output").value_or("-");
  const bool stats = arguments.has("stats");
  const bool emits = !stats || arguments.has("emit") || arguments.has("output");
  const bool prints = emits && output == "-";
  if (arguments.has("json") && !stats) misuse("--json needs --stats");
  for (const std::string& name : arguments.given(program_options())) {
    if (emit != Emit::program) misuse("--{} needs --emit program", name);
  }
  if (emit == Emit::program && stats) misuse("--stats does not go with --emit program");
  if (emits && arguments.has("model") && emit != Emit::cuda) {
    misuse("--emit {} takes one kernel; pass --kernel a name that --model lists with --stats",
           kEmitWords[static_cast<int>(emit)]);
  }
  if (prints && emit == Emit::cubin && ::isatty(STDOUT_FILENO) != 0) {
    misuse("a cubin is not text; name a file with -o");
  }

  const std::vector<Choice> choices = inspected_kernels(arguments);
  std::vector<int> architectures = given_architectures(arguments);
  std::vector<Spec> specs;
  for (const Choice& choice : choices) {
    for (const Spec& spec : specs_of(choice, arguments)) specs.push_back(spec);
  }
  if (emits &&
      ((choices.size() > 1 && !arguments.has("model")) || architectures.size() > 1 ||
       given_heads_per_thread(arguments).size() > 1 || given_hints(arguments).size() > 1)) {
    misuse("the code of one kernel is shown at a time; lists go with --stats alone, or precompile");
  }

  Engine engine(engine_options(arguments));
  if (architectures.empty()) {
    const bool compiles = stats || (emit != Emit::cuda && emit != Emit::program);
    architectures = compiles ? present_architectures(engine) : std::vector{kFallbackArch};
  }
  if (emits) {
    specs.clear();
    for (const Choice& choice : choices) specs.push_back(specs_of(choice, arguments)[0]);
    architectures.resize(1);
    const std::string code = arguments.has("model") ? cuda_of_all(specs)
                             : emit == Emit::program
                                 ? program_of(choices[0], arguments)
                                 : code_of(specs[0], emit, engine, architectures[0]);
    if (prints) {
      std::fwrite(code.data(), 1, code.size(), stdout);
    } else {
      write_file(output, code);
    }
  }
  if (stats) {
    print_statistics(specs, architectures, engine.builder().nvrtc(), style_of(arguments),
                     prints ? stderr : stdout);
  }
  return kSuccess;
}

}  // namespace

Command source_command() {
  return {
      .name = "source",
      .summary = "show a kernel as CUDA, PTX, cubin or SASS, or its registers and accesses",
      .about =
          "Shows one kernel: unless knobs are named, the variant for large calls. It needs\n"
          "no GPU. With --stats alone it compares all variants, and the options take lists.\n"
          "With --model it shows the CUDA or the statistics of all of the model's kernels.",
      .examples =
          "rope-jit source --head-dim 128 --split 22,21,21 --interleaved --conjugate --dtype bf16\n"
          "rope-jit source --norm per_head --positions ids --emit ptx --arch sm_90 -o rope.ptx\n"
          "rope-jit source --norm per_head --emit program --tokens 64 -o rope.cu\n"
          "rope-jit source --slots --out-dtype bf16:fp8 --head-dim 64,128 --stats --arch sm_90",
      .options = with_kernel_options(
          {{"Options",
            {{"emit", "KIND",
              "cuda (default), ptx, cubin, sass, which needs nvdisasm, or program, which launches "
              "and checks it"},
             {"arch", "ARCH", "sm_90, 90 or 9.0 (default: this machine's GPU, else sm_90)"},
             {"output,o", "FILE", "write the code there"},
             {"stats", nullptr, "print registers, spills and the widths of memory accesses"},
             {"backward", nullptr, "show the kernel's backward in its place"},
             kJsonOption}},
           program_options(),
           model_options()}),
      .run = run_source};
}

}  // namespace ropejit::cli
