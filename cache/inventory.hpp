#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "cache/records.hpp"

// Looking after a cache directory. Only regular files and links with rope-jit's suffixes count:
// subdirectories and other files are never read or removed. A link is read as a lookup reads it,
// and removed without its target. It is safe beside running jobs, to which a removed entry is a
// miss.

namespace ropejit::cache {

enum class Kind : std::uint8_t { kernel, tuning, temporary };

enum class State : std::uint8_t {
  intact,
  damaged,
  newer,       ///< In the format of a later release.
  unreadable,  ///< This user may not read it.
  unfinished,  ///< A temporary file that a job may still be writing.
  abandoned,   ///< One that is too old for that.
};

std::string_view name_of(Kind kind);
std::string_view name_of(State state);

struct Item {
  std::filesystem::path path;
  Kind kind;
  State state = State::intact;
  std::int64_t bytes = 0;
  std::chrono::duration<double> age{};  ///< Since it was written.
  KernelEntry kernel{};                 ///< Of an intact kernel, without its source and image.
  TuningRecord tuning{};                ///< Of an intact tuning record.
};

/// Reads and verifies each file, or each of one kind; sorted by name. A directory that does not
/// exist is empty. Throws `Error` for one that cannot be read.
std::vector<Item> list(const std::filesystem::path& directory,
                       std::optional<Kind> only = std::nullopt);

struct Limits {
  std::optional<std::int64_t> bytes{};
  std::optional<std::chrono::duration<double>> age{};
};

/// What has to go: damaged and abandoned files, those past the age, and then the oldest until the
/// rest fits. Tuning records go last, since they are small and slow to remake. Unfinished files
/// always stay.
std::vector<Item> beyond(std::vector<Item> items, const Limits& limits);

/// Throws `Error` if the file is still there.
void remove(const Item& item);

}  // namespace ropejit::cache
