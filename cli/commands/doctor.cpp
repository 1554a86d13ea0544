#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "base/fail.hpp"
#include "cache/files.hpp"
#include "cache/inventory.hpp"
#include "cli/commands.hpp"
#include "cli/machine.hpp"
#include "cli/process.hpp"
#include "cli/spelling.hpp"
#include "generator/name.hpp"
#include "measure/experiment.hpp"
#include "runtime/cuda/resources.hpp"
#include "runtime/load/stock.hpp"

namespace ropejit::cli {
namespace {

/// The findings. A "note" is something missing that this setup can do without.
class Checkup {
 public:
  /// `check` says what it found, or throws what is wrong and how to mend it.
  bool run(const std::string& topic, const std::function<std::string()>& check,
           bool needed = true) {
    stop_if_interrupted();
    try {
      add(topic, "ok", check());
      return true;
    } catch (const std::exception& error) {
      add(topic, needed ? "problem" : "note", error.what());
      healthy = healthy && !needed;
      return false;
    }
  }

  void add(const std::string& topic, const char* status, const std::string& detail) {
    rows.push_back({{"check", topic}, {"status", status}, {"detail", detail}});
  }

  Json rows = Json::array();
  bool healthy = true;
};

std::string cache_contents(const std::filesystem::path& directory) {
  const std::vector<cache::Item> items = cache::list(directory);
  const auto count = [&](auto member, auto value) {
    return static_cast<std::size_t>(
        std::count_if(items.begin(), items.end(),
                      [&](const cache::Item& item) { return item.*member == value; }));
  };
  if (const std::size_t files = count(&cache::Item::state, cache::State::unreadable)) {
    refuse("{0} has {1} that this user cannot read; run chmod -R a+rX {0}", directory.string(),
           counted(files, "file"));
  }
  if (const std::size_t files = count(&cache::Item::state, cache::State::damaged)) {
    refuse("{0} has {1}; run rope-jit cache prune --cache-dir {0}", directory.string(),
           counted(files, "damaged file"));
  }
  return fmt::format("{}: {}, {}", directory.string(),
                     counted(count(&cache::Item::kind, cache::Kind::kernel), "kernel"),
                     counted(count(&cache::Item::kind, cache::Kind::tuning), "tuning record"));
}

/// Leaves nothing behind. A missing directory needs a parent that can be written.
std::string check_writable(const std::filesystem::path& directory) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  fs::path existing = fs::absolute(directory, ignored);
  while (!fs::exists(fs::symlink_status(existing, ignored)) && existing.has_relative_path()) {
    existing = existing.parent_path();
  }
  catch_interrupts();
  try {
    cache::probe_writing(existing);
  } catch (const Error& error) {
    refuse(
        "{}, so every process will compile and tune the kernels that {} lacks; set "
        "ROPE_JIT_CACHE_DIR to a writable directory with free space",
        error.what(), directory.string());
  }
  return "new kernels and tuning records are kept";
}

void check_caches(Checkup& checkup, const Options& options) {
  if (!options.cache_dir.empty())
    checkup.run("cache", [&] { return cache_contents(options.cache_dir); });
  checkup.run(
      "cache writing", [&] { return check_writable(required_cache_dir(options)); },
      options.compile);
  for (const std::filesystem::path& directory : options.read_only_caches) {
    checkup.run("read-only cache", [&] {
      if (::access(directory.c_str(), F_OK) != 0) {
        refuse("{} cannot be reached; correct ROPE_JIT_CACHE_PATH", directory.string());
      }
      return cache_contents(directory);
    });
  }
}

/// Where nothing may be compiled, a cache must have a kernel that the GPU takes.
std::string check_shipped_kernels(const Options& options, const Gpu* gpu) {
  Engine engine(options);
  const Stock stock = take_stock(engine.cache().searched(),
                                 gpu != nullptr ? std::optional(gpu->arch) : std::nullopt);
  if (!stock.usable) {
    refuse("compiling is off, and no cache has a usable kernel{}: {}. Run: rope-jit precompile {}",
           gpu != nullptr ? fmt::format(" on sm_{}", gpu->arch) : "", stock.findings,
           stock.rebuild.empty() ? "--model config.json " + stock.target : stock.rebuild);
  }
  if (gpu == nullptr) return stock.findings;
  Engine::GpuSide& side = engine.gpu_side();
  const Gpu& own = side.driver.gpu(gpu->ordinal);
  const CurrentGpu current(side.driver, own);
  side.kernels.get(*stock.usable, own);
  return fmt::format("{}. GPU {} loaded one", stock.findings, own.ordinal);
}

Workload small_workload() {
  return {.operation = parse_operation("d128-half-bf16-linear-cos_sin.fp32-w8"),
          .tokens = 33,
          .heads = {4, 2}};
}

std::string run_checked_kernel(Engine& engine, int device) {
  Experiment experiment(engine, small_workload(), device);
  const Verdict verdict = experiment.verify(experiment.usual_launcher());
  if (!verdict.passed()) {
    refuse("a kernel gave wrong results ({}); report this with the lines above",
           verdict.first_fault);
  }
  return fmt::format("compiled, ran on GPU {} and matched fp64 in {} elements", device,
                     verdict.elements);
}

std::string compile_only(Engine& engine) {
  const Spec spec = default_variants(small_workload().operation)[0];
  return fmt::format("compiled for {}, but not run without a GPU",
                     engine.builder().compile(spec, kFallbackArch).arch);
}

void check_cuda(Checkup& checkup, const Options& options, int device) {
  // The kernel is compiled afresh, and leaves nothing in the user's cache.
  std::optional<ScratchDirectory> scratch;
  try {
    scratch.emplace();
  } catch (const Error& error) {
    checkup.add("temporary files", "note", error.what());
  }
  Engine engine({.cache_dir = scratch ? scratch->path() : "",
                 .nvrtc = options.nvrtc,
                 .tune = false,
                 .dependent_launch = options.dependent_launch});
  int driver_major = 13;
  const bool has_gpu = checkup.run("driver", [&] {
    const Driver& driver = engine.gpu_side().driver;
    driver_major = driver.version / 1000;
    return "serves CUDA " + driver.version_text();
  });
  for (const Gpu& gpu : has_gpu ? engine.gpu_side().driver.gpus : std::vector<Gpu>()) {
    checkup.add(
        fmt::format("GPU {}", gpu.ordinal), "ok",
        fmt::format("{}, sm_{}, {} multiprocessors", gpu.name, gpu.arch, gpu.multiprocessors));
  }
  if (!options.compile) {
    checkup.run("precompiled kernels", [&] {
      return check_shipped_kernels(options,
                                   has_gpu ? &engine.gpu_side().driver.gpu(device) : nullptr);
    });
  }
  const auto describe_nvrtc = [&] {
    const Nvrtc& nvrtc = engine.builder().nvrtc(driver_major);
    return fmt::format("{} at {}, for sm_{} to sm_{}", nvrtc.version_text(), nvrtc.path().string(),
                       nvrtc.architectures().front(), nvrtc.architectures().back());
  };
  if (!checkup.run("NVRTC", describe_nvrtc, options.compile)) {
    checkup.add("kernel", "note", "none was run, since that needs NVRTC");
    return;
  }
  checkup.run("kernel",
              [&] { return has_gpu ? run_checked_kernel(engine, device) : compile_only(engine); });
}

int run_doctor(const Arguments& arguments) {
  const int device = device_of(arguments);
  const std::optional<std::string> cache_dir = arguments.path("cache-dir");
  Checkup checkup;
  checkup.add("rope-jit", "ok", version());
  Options options;
  const bool settings_known = checkup.run("settings", [&] {
    options = Options::from_environment();
    const auto word = [](bool value) { return value ? "on" : "off"; };
    return fmt::format("compile {}, tune {}, check {}, log {}, PDL {}, early trigger {}",
                       word(options.compile), word(options.tune), word(options.check),
                       word(options.log), word(options.dependent_launch),
                       word(options.early_trigger));
  });
  if (cache_dir) options.cache_dir = *cache_dir;
  if (settings_known) check_caches(checkup, options);
  check_cuda(checkup, options, device);

  Table table(style_of(arguments),
              {{"check", "check"}, {"status", "status"}, {"detail", "detail"}});
  table.add_all(checkup.rows);
  table.finish({{"healthy", checkup.healthy}}, "checks");
  return checkup.healthy ? kSuccess : kFailure;
}

}  // namespace

Command doctor_command() {
  return {.name = "doctor",
          .summary = "check the driver, NVRTC, GPUs and cache, and say how to mend them",
          .about =
              "Shows what rope-jit finds on this machine, and runs one checked kernel where it\n"
              "can. It fails if it finds a problem for a job with these settings. It changes\n"
              "nothing.",
          .examples =
              "rope-jit doctor\n"
              "ROPE_JIT_COMPILE=off rope-jit doctor --cache-dir kernels --json",
          .options = {{"Options", {kDeviceOption, kCacheDirOption, kJsonOption}}},
          .run = run_doctor};
}

}  // namespace ropejit::cli
