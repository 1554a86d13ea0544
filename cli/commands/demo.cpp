#include <fmt/format.h>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "cli/commands.hpp"
#include "cli/machine.hpp"
#include "cli/process.hpp"
#include "cli/spelling.hpp"
#include "generator/name.hpp"
#include "measure/experiment.hpp"

namespace ropejit::cli {
namespace {

template <class... Args>
void print_step(std::string_view topic, fmt::format_string<Args...> format, Args&&... args) {
  stop_if_interrupted();
  fmt::print("{:<14}{}\n", topic, fmt::format(format, std::forward<Args>(args)...));
}

void require_cache_hit(const Engine& engine) {
  const Statistics statistics = engine.statistics();
  if (statistics.compiles != 0 || statistics.cache_hits == 0) {
    fail(ErrorCode::io_failed,
         "the kernel did not come back from {}; check that disk, or set TMPDIR",
         engine.options().cache_dir.string());
  }
}

void demo_without_gpu(const Options& options, const Workload& workload) {
  const Spec spec = default_variants(workload.operation)[0];
  print_step("Kernel", "{}", name_of(spec));
  Engine first(options);
  const Stopwatch compiling;
  const cache::KernelEntry entry = first.builder().compile(spec, kFallbackArch);
  first.cache().store(entry);
  print_step("Cold compile", "{:.0f} ms with NVRTC {}: {} of CUDA became {} of {} for {}",
             compiling.milliseconds(), entry.compiler, bytes_text(std::ssize(entry.source)),
             bytes_text(std::ssize(entry.image)), entry.kind, entry.arch);

  Engine second(options);
  const Stopwatch finding;
  static_cast<void>(second.builder().find(spec, kFallbackArch));
  require_cache_hit(second);
  print_step("Cache hit", "{:.2f} ms in a new runtime, with no compile", finding.milliseconds());
  print_step("Not run", "the tuned block size, the error and the copy ratio need a GPU");
}

void compile_and_tune(Engine& engine, const Workload& workload, int device) {
  Experiment experiment(engine, workload, device);
  const Plan& plan = experiment.plan();
  const Stopwatch compiling;
  engine.gpu_side().kernels.load_all(default_variants(plan.operation), experiment.gpu());
  const Launcher untuned = experiment.launcher(default_spec(plan).knobs);
  const double compile_ms = compiling.milliseconds();
  const Stopwatch tuning;
  const Launcher tuned = experiment.usual_launcher();
  const double tuning_ms = tuning.milliseconds();
  print_step("Kernel", "{}", name_of(untuned.kernel->spec));
  print_step("Cold compile", "{:.0f} ms on an empty cache", compile_ms);
  print_step("Block size", "{} threads, {}", tuned.block_size,
             engine.statistics().tunings == 0 ? "the default, not tuned"
                                              : fmt::format("tuned in {:.0f} ms", tuning_ms));
}

bool rotate_from_cache(const Options& options, const Workload& workload, int device) {
  Engine engine(options);
  Experiment experiment(engine, workload, device);
  const Stopwatch finding;
  const Launcher launcher = experiment.usual_launcher();
  require_cache_hit(engine);
  print_step("Cache hit", "{:.2f} ms in a new runtime, with no compile", finding.milliseconds());

  const Verdict verdict = experiment.verify(launcher);
  if (!verdict.passed()) {
    log_line("{} of {} elements are wrong: {}", verdict.wrong, verdict.elements,
             verdict.first_fault);
    return false;
  }
  print_step("Error", "at most {:.2g} against fp64; all {} elements are within the bound",
             verdict.largest_error, verdict.elements);
  const Comparison comparison = experiment.time({launcher});
  const double ours = comparison.launchers[0].microseconds;
  print_step("Copy ratio", "{:.3f}: {:.1f} us, and {:.1f} us for a copy of the same {}",
             comparison.copy.microseconds / ours, ours, comparison.copy.microseconds,
             bytes_text(experiment.bytes()));
  return true;
}

int run_demo(const Arguments& arguments) {
  const int device = device_of(arguments);
  const ScratchDirectory scratch;
  const Options environment = Options::from_environment();
  const Options options{.cache_dir = scratch.path(),
                        .nvrtc = environment.nvrtc,
                        .log = environment.log,
                        .dependent_launch = environment.dependent_launch,
                        .early_trigger = environment.early_trigger};
  const Workload& workload = workload_named("wan-causal");
  print_step("Workload", "{}: bf16 [{}, {}, {}, {}] on a {} grid from frame {}", workload.about,
             workload.batch, workload.tokens, workload.heads[0],
             workload.operation.widest_window().head_dim, fmt::join(workload.grid, "x"),
             workload.offset);

  Engine engine(options);
  try {
    const Driver& driver = engine.gpu_side().driver;
    const Gpu& gpu = driver.gpu(device);
    print_step("GPU", "{} (sm_{}), driver for CUDA {}", gpu.name, gpu.arch, driver.version_text());
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable) throw;
    print_step("No GPU", "{}", error.what());
    demo_without_gpu(options, workload);
    return kSuccess;
  }
  compile_and_tune(engine, workload, device);
  return rotate_from_cache(options, workload, device) ? kSuccess : kFailure;
}

}  // namespace

Command demo_command() {
  return {.name = "demo",
          .summary = "compile, cache, tune, check and time one kernel",
          .about =
              "Rotates a chunk of causal Wan with Wan's frequency table, and shows each step.\n"
              "It uses a temporary cache and leaves yours alone. With no GPU it compiles and\n"
              "caches for sm_90.",
          .examples = "rope-jit demo",
          .options = {{"Options", {kDeviceOption}}},
          .run = run_demo};
}

}  // namespace ropejit::cli
