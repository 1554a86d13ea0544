#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <vector>

#include "cache/records.hpp"

namespace ropejit::cache {

/// One directory to write and any number to read. Safe among threads and processes, with no lock.
/// Whatever cannot be read whole is a miss.
class Cache {
 public:
  Cache(const std::filesystem::path& directory,
        const std::vector<std::filesystem::path>& read_only);

  /// Of `wanted`, only the key and the name need to be set.
  [[nodiscard]] std::optional<KernelEntry> find(const KernelEntry& wanted) const;
  [[nodiscard]] std::optional<TuningRecord> find(const TuningRecord& wanted) const;

  /// Replaces what has the same key. Throws `Error` if it cannot.
  template <class Record>
  void store(const Record& record) const {
    publish(file_name(record), encode(record));
  }

  /// For jobs that must go on: the first failure prints a warning, and later ones nothing.
  template <class Record>
  void store_or_warn(const Record& record) {
    publish_or_warn(file_name(record), encode(record));
  }

  [[nodiscard]] const std::filesystem::path& directory() const { return directory_; }
  /// That one, and then those that are only read.
  [[nodiscard]] const std::vector<std::filesystem::path>& searched() const { return searched_; }

 private:
  void publish(const std::string& name, const std::string& bytes) const;
  void publish_or_warn(const std::string& name, const std::string& bytes);

  std::filesystem::path directory_;
  std::vector<std::filesystem::path> searched_;
  std::atomic<bool> warned_ = false;
};

}  // namespace ropejit::cache
