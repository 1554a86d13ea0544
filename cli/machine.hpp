#pragma once

#include <filesystem>
#include <vector>

#include "cli/table.hpp"
#include "runtime/engine.hpp"

// The options that say where a command works: the cache, the architectures and the GPU.

namespace ropejit::cli {

/// The architecture to compile for on a machine without a GPU.
inline constexpr int kFallbackArch = 90;

inline constexpr Option kCacheDirOption{
    "cache-dir", "DIR", "the cache (default: $ROPE_JIT_CACHE_DIR, else ~/.cache/rope-jit)"};
inline constexpr Option kDeviceOption{"device", "N", "the GPU's ordinal (default: 0)"};

/// The options of the environment, with --cache-dir on top.
Options engine_options(const Arguments& arguments);

/// The cache directory. Throws if there is none.
std::filesystem::path required_cache_dir(const Options& options);

/// Options with only the cache of --cache-dir. Without that option, with every cache that a job
/// would read: its own and those of ROPE_JIT_CACHE_PATH.
Options inspected_caches(const Arguments& arguments);

int device_of(const Arguments& arguments);

/// Those of --arch, sorted. Empty without it.
std::vector<int> given_architectures(const Arguments& arguments);

/// Those of this machine's GPUs, or else, with a message, `kFallbackArch`. Opens the driver.
std::vector<int> present_architectures(Engine& engine);

/// What a measurement was made with: rope_jit, gpu, arch, driver and nvrtc. Throws without a GPU.
Json machine_report(Engine& engine, int device);

/// The same in one line.
std::string machine_text(const Json& report);

}  // namespace ropejit::cli
