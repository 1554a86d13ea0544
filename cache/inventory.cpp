#include "cache/inventory.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "base/fail.hpp"
#include "cache/files.hpp"

namespace ropejit::cache {
namespace {

// A write takes milliseconds. The rest is for a suspended job, and for the clocks of other hosts.
constexpr std::chrono::hours kLongestWrite{1};

std::optional<Kind> kind_of(const std::filesystem::path& path) {
  const std::string suffix = path.extension().string();
  if (suffix == kKernelSuffix) return Kind::kernel;
  if (suffix == kTuningSuffix) return Kind::tuning;
  if (suffix == kTemporarySuffix) return Kind::temporary;
  return std::nullopt;
}

template <class Record>
State take_record(Decoded<Record> decoded, const std::filesystem::path& path, Record& record) {
  if (decoded.condition == Condition::newer) return State::newer;
  // No lookup would find a record that lies under the wrong file name.
  if (decoded.condition != Condition::intact || file_name(decoded.record) != path.filename()) {
    return State::damaged;
  }
  record = std::move(decoded.record);
  return State::intact;
}

/// Nothing for what is neither a regular file nor a link, or has just been removed.
std::optional<Item> examine(const std::filesystem::path& path, Kind kind) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) {
    if (errno != EACCES) return std::nullopt;
    return Item{.path = path, .kind = kind, .state = State::unreadable};
  }
  if (S_ISLNK(status.st_mode)) {
    const bool reached = ::stat(path.c_str(), &status) == 0;
    if (!reached && errno == EACCES)
      return Item{.path = path, .kind = kind, .state = State::unreadable};
    if (!reached || !S_ISREG(status.st_mode))
      return Item{.path = path, .kind = kind, .state = State::damaged};
  }
  if (!S_ISREG(status.st_mode)) return std::nullopt;
  const auto written = std::chrono::seconds(status.st_mtim.tv_sec) +
                       std::chrono::nanoseconds(status.st_mtim.tv_nsec);
  Item item{.path = path,
            .kind = kind,
            .bytes = status.st_size,
            .age = std::chrono::system_clock::now().time_since_epoch() - written};
  if (kind == Kind::temporary) {
    item.state = item.age > kLongestWrite ? State::abandoned : State::unfinished;
  } else if (const std::optional<std::string> bytes = read_file(path)) {
    item.state = kind == Kind::kernel ? take_record(decode_kernel(*bytes), path, item.kernel)
                                      : take_record(decode_tuning(*bytes), path, item.tuning);
    std::string().swap(item.kernel.source);
    std::string().swap(item.kernel.image);
  } else if (::access(path.c_str(), R_OK) == 0) {
    item.state = State::damaged;
  } else if (errno == EACCES) {
    item.state = State::unreadable;
  } else {
    return std::nullopt;
  }
  return item;
}

}  // namespace

std::string_view name_of(Kind kind) {
  constexpr std::array<std::string_view, 3> kNames{"kernel", "tuning", "temporary"};
  return kNames[static_cast<std::size_t>(kind)];
}

std::string_view name_of(State state) {
  constexpr std::array<std::string_view, 6> kNames{"intact",     "damaged",    "newer",
                                                   "unreadable", "unfinished", "abandoned"};
  return kNames[static_cast<std::size_t>(state)];
}

std::vector<Item> list(const std::filesystem::path& directory, std::optional<Kind> only) {
  std::vector<Item> items;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::optional<Kind> kind = kind_of(entry->path());
    if (!kind || (only && kind != only)) continue;
    if (std::optional<Item> item = examine(entry->path(), *kind)) items.push_back(std::move(*item));
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    fail(ErrorCode::io_failed, "cannot read {}: {}", directory.string(), error.message());
  }
  std::sort(items.begin(), items.end(),
            [](const Item& a, const Item& b) { return a.path < b.path; });
  return items;
}

std::vector<Item> beyond(std::vector<Item> items, const Limits& limits) {
  const auto rank = [](const Item& item) { return std::pair(item.kind != Kind::tuning, item.age); };
  std::sort(items.begin(), items.end(),
            [&](const Item& a, const Item& b) { return rank(a) < rank(b); });
  std::vector<Item> surplus;
  std::int64_t bytes = 0;
  for (Item& item : items) {
    if (item.state == State::unfinished) continue;
    const bool useless = item.state == State::damaged || item.state == State::abandoned ||
                         (limits.age && item.age > *limits.age);
    if (!useless) bytes += item.bytes;
    if (useless || (limits.bytes && bytes > *limits.bytes)) surplus.push_back(std::move(item));
  }
  return surplus;
}

void remove(const Item& item) {
  if (::unlink(item.path.c_str()) == 0 || errno == ENOENT) return;
  fail(ErrorCode::io_failed, "cannot remove {}: {}", item.path.string(),
       std::generic_category().message(errno));
}

}  // namespace ropejit::cache
