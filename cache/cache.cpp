#include "cache/cache.hpp"

#include "base/fail.hpp"
#include "base/log.hpp"
#include "cache/files.hpp"

namespace ropejit::cache {
namespace {

template <class Record>
std::optional<Record> find_in(const std::vector<std::filesystem::path>& directories,
                              const Record& wanted, Decoded<Record> (*decode)(std::string_view)) {
  const std::string name = file_name(wanted);
  for (const auto& directory : directories) {
    const std::optional<std::string> bytes = read_file(directory / name);
    if (!bytes) continue;
    Decoded<Record> found = decode(*bytes);
    // The second test catches an intact file that was renamed.
    if (found.condition == Condition::intact && file_name(found.record) == name) {
      return std::move(found.record);
    }
  }
  return std::nullopt;
}

/// A relative path keeps its meaning when the process changes directory.
std::filesystem::path anchored(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path absolute = std::filesystem::absolute(path, error);
  return error ? path : absolute;
}

}  // namespace

Cache::Cache(const std::filesystem::path& directory,
             const std::vector<std::filesystem::path>& read_only) {
  if (!directory.empty()) {
    directory_ = anchored(directory);
    searched_.push_back(directory_);
  }
  for (const auto& path : read_only) searched_.push_back(anchored(path));
}

std::optional<KernelEntry> Cache::find(const KernelEntry& wanted) const {
  return find_in(searched_, wanted, decode_kernel);
}

std::optional<TuningRecord> Cache::find(const TuningRecord& wanted) const {
  return find_in(searched_, wanted, decode_tuning);
}

void Cache::publish(const std::string& name, const std::string& bytes) const {
  if (directory_.empty()) fail(ErrorCode::io_failed, "there is no cache directory");
  publish_file(directory_ / name, bytes);
}

void Cache::publish_or_warn(const std::string& name, const std::string& bytes) {
  try {
    publish(name, bytes);
  } catch (const Error& error) {
    if (warned_.exchange(true)) return;
    log_line(
        "warning: {}. New kernels and tunings stay in memory; set ROPE_JIT_CACHE_DIR to a "
        "writable directory to keep them.",
        error.what());
  }
}

}  // namespace ropejit::cache
