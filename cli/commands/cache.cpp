#include <fmt/format.h>

#include <algorithm>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "cache/inventory.hpp"
#include "cli/commands.hpp"
#include "cli/machine.hpp"
#include "cli/spelling.hpp"
#include "runtime/load/stock.hpp"

namespace ropejit::cli {
namespace {

using Items = std::vector<cache::Item>;

std::string age_text(double seconds) {
  for (const auto& [unit, length] : {std::pair{"d", 86400}, {"h", 3600}, {"m", 60}}) {
    if (seconds >= length) return fmt::format("{:.0f}{}", seconds / length, unit);
  }
  return fmt::format("{:.0f}s", std::max(seconds, 0.0));
}

Json item_row(const cache::Item& item) {
  Json row{{"kind", name_of(item.kind)},   {"state", name_of(item.state)},
           {"file", item.path.filename()}, {"cache_dir", item.path.parent_path()},
           {"bytes", item.bytes},          {"age_s", item.age.count()}};
  if (item.state != cache::State::intact) return row;
  if (item.kind == cache::Kind::kernel) {
    if (is_outdated(item)) row["state"] = "outdated";
    row.update({{"name", item.kernel.name},
                {"arch", item.kernel.arch},
                {"image", item.kernel.kind},
                {"nvrtc", item.kernel.compiler}});
  } else {
    row.update({{"name", item.tuning.kernel},
                {"gpu", item.tuning.gpu},
                {"layout", item.tuning.layout},
                {"size_log2", item.tuning.size_log2},
                {"block_size", item.tuning.block_size},
                {"dependent_launch", item.tuning.dependent_launch},
                {"lookahead", item.tuning.lookahead}});
  }
  return row;
}

/// The fields that only the text has.
Json item_text_fields(const cache::Item& item) {
  Json fields{{"size", bytes_text(item.bytes)}, {"age", age_text(item.age.count())}};
  if (item.state != cache::State::intact) {
    fields["name"] = item.path.filename();
  } else if (item.kind == cache::Kind::kernel) {
    fields["for"] = fmt::format("{} {}", item.kernel.arch, item.kernel.kind);
  } else {
    fields["for"] = fmt::format("{} {} 2^{} B: block {}", item.tuning.gpu, item.tuning.layout,
                                item.tuning.size_log2, item.tuning.block_size);
  }
  return fields;
}

/// Prints the items that `shown` accepts, by their rows.
void print_items(const Items& items, const Directories& directories, Style style,
                 const std::function<bool(const Json&)>& shown) {
  Json rows = Json::array();
  for (const cache::Item& item : items) {
    Json row = item_row(item);
    if (style == Style::text) row.update(item_text_fields(item));
    if (shown(row)) rows.push_back(std::move(row));
  }
  std::vector<Column> columns{{"kind", "kind"},  {"state", "state"}, {"size", "size", 0},
                              {"age", "age", 0}, {"name", "name"},   {"for", "for"}};
  if (directories.size() > 1) columns.push_back({"cache_dir", "cache"});
  Table table(style, columns);
  table.add_all(rows);
  table.finish({{"cache_dir", directories[0]}, {"caches", directories}}, "entries");
}

std::string items_text(const Items& items) {
  std::int64_t bytes = 0;
  for (const cache::Item& item : items) bytes += item.bytes;
  return fmt::format("{} ({})", counted(items.size(), "file"), bytes_text(bytes));
}

std::string directories_text(const Directories& directories) {
  const std::vector<std::string> names(directories.begin(), directories.end());
  return fmt::format("{}", fmt::join(names, ", "));
}

/// Throws if a cache is missing. With ROPE_JIT_CACHE_PATH, the writable one need not exist yet.
void require_caches(const Options& options) {
  const bool shipped = !options.read_only_caches.empty();
  for (const auto& directory :
       shipped ? options.read_only_caches : std::vector{options.cache_dir}) {
    std::error_code ignored;
    if (std::filesystem::exists(directory, ignored)) continue;
    fail(ErrorCode::io_failed, "there is no cache at {}; check {}", directory.string(),
         shipped ? "ROPE_JIT_CACHE_PATH" : "--cache-dir");
  }
}

int verify_items(const Items& items, const Directories& directories, Style style) {
  print_items(items, directories, style,
              [&](const Json& row) { return style == Style::json || row["state"] != "intact"; });
  const auto count = [&](cache::State state) {
    return std::count_if(items.begin(), items.end(),
                         [&](const cache::Item& item) { return item.state == state; });
  };
  const auto damaged = count(cache::State::damaged);
  const auto unreadable = count(cache::State::unreadable);
  log_line(
      "{} in {}: {} damaged{}", items_text(items), directories_text(directories), damaged,
      damaged == 0 ? "" : "; a job that may compile replaces them, and 'cache prune' removes them");
  if (unreadable != 0) log_line("{} could not be read; check their permissions", unreadable);
  return damaged + unreadable == 0 ? kSuccess : kFailure;
}

int remove_items(Items unwanted, const std::filesystem::path& directory,
                 const Arguments& arguments) {
  const bool dry_run = arguments.has("dry-run");
  const Style style = style_of(arguments);
  Items removed;
  for (cache::Item& item : unwanted) {
    try {
      if (!dry_run) cache::remove(item);
      removed.push_back(std::move(item));
    } catch (const Error& error) {
      log_line("{}", printable(error.what()));
    }
  }
  if (dry_run || style == Style::json) {
    print_items(removed, {directory}, style, [](const Json&) { return true; });
  }
  log_line("{} {} from {}", dry_run ? "would remove" : "removed", items_text(removed),
           directory.string());
  return removed.size() == unwanted.size() ? kSuccess : kFailure;
}

std::string cache_action(const Arguments& arguments) {
  const std::vector<std::string> actions{"list", "verify", "prune", "clear"};
  if (arguments.operands().empty()) misuse("name an action: {}", fmt::join(actions, ", "));
  const std::string& action = arguments.operands()[0];
  if (std::count(actions.begin(), actions.end(), action) == 0) {
    misuse("there is no action '{}'; did you mean {}?", action, nearest(action, actions));
  }
  for (const char* limit : {"max-size", "older-than", "outdated"}) {
    if (arguments.has(limit) && action != "prune") misuse("--{} goes only with prune", limit);
  }
  return action;
}

int show_caches(const Arguments& arguments, bool verify) {
  const Options options = inspected_caches(arguments);
  if (verify) require_caches(options);
  Directories directories;
  if (!options.cache_dir.empty()) directories.push_back(options.cache_dir);
  for (const auto& directory : options.read_only_caches) {
    if (std::ranges::count(directories, directory) == 0) directories.push_back(directory);
  }
  Items items;
  for (const auto& directory : directories)
    std::ranges::move(cache::list(directory), std::back_inserter(items));
  if (verify) return verify_items(items, directories, style_of(arguments));
  print_items(items, directories, style_of(arguments), [](const Json&) { return true; });
  if (!arguments.has("json"))
    log_line("{} in {}", items_text(items), directories_text(directories));
  return kSuccess;
}

int run_cache(const Arguments& arguments) {
  const std::string action = cache_action(arguments);
  if (action == "list" || action == "verify") return show_caches(arguments, action == "verify");
  cache::Limits limits;
  if (const auto size = arguments.text("max-size")) limits.bytes = read_bytes("max-size", *size);
  if (const auto age = arguments.text("older-than")) {
    limits.age = std::chrono::duration<double>(read_age("older-than", *age));
  }
  if (action == "clear") limits.bytes = -1;

  const std::filesystem::path directory = required_cache_dir(engine_options(arguments));
  Items unwanted;
  Items rest;
  for (cache::Item& item : cache::list(directory)) {
    const bool outdated = arguments.has("outdated") && item.kind == cache::Kind::kernel &&
                          item.state == cache::State::intact && is_outdated(item);
    (outdated ? unwanted : rest).push_back(std::move(item));
  }
  std::ranges::move(cache::beyond(std::move(rest), limits), std::back_inserter(unwanted));
  return remove_items(std::move(unwanted), directory, arguments);
}

}  // namespace

Command cache_command() {
  return {.name = "cache",
          .summary = "list, verify, prune or clear a cache",
          .operands = "list|verify|prune|clear",
          .most_operands = 1,
          .about =
              "  list    show kernels and tuning records; --kernel takes the names\n"
              "  verify  show what is not intact, and fail if anything is damaged\n"
              "  prune   remove what is damaged, left by a killed job, or beyond the limits\n"
              "  clear   remove all kernels and tuning records\n\n"
              "Without --cache-dir, list and verify also cover ROPE_JIT_CACHE_PATH.\n"
              "They touch only rope-jit's own files, and are safe beside running jobs.",
          .examples =
              "rope-jit cache list\n"
              "rope-jit cache verify --cache-dir kernels\n"
              "rope-jit cache prune --max-size 100M --older-than 30d",
          .options = {{"Options",
                       {kCacheDirOption,
                        {"max-size", "SIZE", "prune the oldest until the rest fits: 500M, 2GiB"},
                        {"older-than", "AGE", "prune what was written longer ago: 12h, 30d"},
                        {"outdated", nullptr, "prune the kernels of other releases"},
                        {"dry-run", nullptr, "show what prune or clear would remove"},
                        kJsonOption}}},
          .run = run_cache};
}

}  // namespace ropejit::cli
