#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string>

#include "base/fail.hpp"
#include "base/home.hpp"
#include "base/text.hpp"
#include "ropejit/runtime.hpp"

namespace ropejit {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool switch_variable(const char* name, bool fallback) {
  const std::string value = lowercase(variable(name));
  if (value.empty()) return fallback;
  if (value == "1" || value == "on" || value == "true" || value == "yes") return true;
  if (value == "0" || value == "off" || value == "false" || value == "no") return false;
  refuse("{} is '{}', but must be on or off (or 1 or 0)", name, variable(name));
}

std::vector<std::filesystem::path> path_list_variable(const char* name) {
  const std::string list = variable(name);
  std::vector<std::filesystem::path> paths;
  for (const std::string_view item : split_text(list, ':')) {
    if (!item.empty()) paths.emplace_back(expand_home(std::string(item)));
  }
  return paths;
}

std::filesystem::path default_cache_dir() {
  if (const std::string chosen = variable("ROPE_JIT_CACHE_DIR"); !chosen.empty())
    return expand_home(chosen);
  // The XDG specification has a relative path ignored.
  if (const std::filesystem::path base = variable("XDG_CACHE_HOME"); base.is_absolute()) {
    return base / "rope-jit";
  }
  const std::filesystem::path home = variable("HOME");
  return home.empty() ? home : home / ".cache" / "rope-jit";
}

}  // namespace

Options Options::from_environment() {
  return {.cache_dir = default_cache_dir(),
          .read_only_caches = path_list_variable("ROPE_JIT_CACHE_PATH"),
          .nvrtc = path_list_variable("ROPE_JIT_NVRTC"),
          .compile = switch_variable("ROPE_JIT_COMPILE", true),
          .tune = switch_variable("ROPE_JIT_TUNE", true),
          .check = switch_variable("ROPE_JIT_CHECK", false),
          .log = switch_variable("ROPE_JIT_LOG", false),
          .dependent_launch = switch_variable("ROPE_JIT_PDL", true),
          .early_trigger = switch_variable("ROPE_JIT_EARLY_TRIGGER", false)};
}

}  // namespace ropejit
