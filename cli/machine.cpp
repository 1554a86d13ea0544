#include "cli/machine.hpp"

#include <set>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "cli/spelling.hpp"

namespace ropejit::cli {

Options engine_options(const Arguments& arguments) {
  Options options = Options::from_environment();
  if (const auto directory = arguments.path("cache-dir")) options.cache_dir = *directory;
  return options;
}

std::filesystem::path required_cache_dir(const Options& options) {
  if (options.cache_dir.empty()) {
    fail(ErrorCode::io_failed,
         "there is no cache directory, since HOME is not set; pass --cache-dir or set "
         "ROPE_JIT_CACHE_DIR");
  }
  return options.cache_dir;
}

Options inspected_caches(const Arguments& arguments) {
  Options options = engine_options(arguments);
  if (arguments.has("cache-dir")) options.read_only_caches.clear();
  if (options.read_only_caches.empty()) required_cache_dir(options);
  return options;
}

int device_of(const Arguments& arguments) {
  return static_cast<int>(arguments.integer("device", 0, 1023).value_or(0));
}

std::vector<int> given_architectures(const Arguments& arguments) {
  std::set<int> architectures;
  for (const std::string& item : arguments.list("arch")) {
    architectures.insert(read_arch("arch", item));
  }
  return {architectures.begin(), architectures.end()};
}

std::vector<int> present_architectures(Engine& engine) {
  std::set<int> architectures;
  try {
    const Driver& driver = engine.gpu_side().driver;
    for (const Gpu& gpu : driver.gpus) architectures.insert(gpu.arch);
    // Of several NVRTCs, this chooses one whose code the driver takes.
    if (!architectures.empty()) engine.builder().nvrtc(driver.version / 1000);
  } catch (const Error& error) {
    // A missing NVRTC is reported where something has to be compiled.
    if (error.code() != ErrorCode::unavailable) throw;
  }
  if (!architectures.empty()) return {architectures.begin(), architectures.end()};
  log_line("no GPU is present, so this is for sm_{}; choose with --arch", kFallbackArch);
  return {kFallbackArch};
}

Json machine_report(Engine& engine, int device) {
  const Driver& driver = engine.gpu_side().driver;
  const Gpu& gpu = driver.gpu(device);
  Json report{{"rope_jit", version()},
              {"gpu", gpu.name},
              {"arch", fmt::format("sm_{}", gpu.arch)},
              {"driver", driver.version_text()}};
  try {
    report["nvrtc"] = engine.builder().nvrtc(driver.version / 1000).version_text();
  } catch (const Error&) {
    report["nvrtc"] = nullptr;  // The cache may have all that is needed.
  }
  return report;
}

std::string machine_text(const Json& report) {
  const auto text = [&](const char* key) {
    return report[key].is_null() ? "absent" : report[key].get<std::string>();
  };
  return fmt::format("{} ({}), driver for CUDA {}, NVRTC {}", text("gpu"), text("arch"),
                     text("driver"), text("nvrtc"));
}

}  // namespace ropejit::cli
