#include "runtime/load/stock.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/log.hpp"
#include "base/text.hpp"
#include "generator/name.hpp"
#include "runtime/load/builder.hpp"

namespace ropejit {
namespace {

/// As one word of a shell.
std::string shell_word(const std::filesystem::path& path) {
  const std::string& text = path.native();
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("/._-+").find(c) != std::string_view::npos;
  };
  if (std::ranges::all_of(text, plain)) return text;
  return fmt::format("'{}'", fmt::join(split_text(text, '\''), "'\\''"));
}

bool serves(const cache::KernelEntry& entry, int arch) {
  return std::ranges::any_of(serving_architectures(arch),
                             [&](int own) { return entry.arch == fmt::format("sm_{}", own); });
}

/// What one directory holds.
struct Shelf {
  std::optional<Spec> usable;
  std::map<std::string, int> counts;  ///< Of kernels, by what is to say of them.
  bool can_be_rebuilt = false;
};

Shelf read_shelf(const std::filesystem::path& directory, std::optional<int> arch,
                 std::string_view name) {
  Shelf shelf;
  for (const cache::Item& item : cache::list(directory, cache::Kind::kernel)) {
    std::string finding;
    if (item.state != cache::State::intact) {
      finding = name_of(item.state);
    } else if (!name.empty() && item.kernel.name != name) {
      finding = "for other calls";
    } else if (is_outdated(item)) {
      finding = "outdated (from another release)";
      shelf.can_be_rebuilt = true;
    } else {
      finding = "for " + item.kernel.arch;
      if (arch && !serves(item.kernel, *arch)) {
        shelf.can_be_rebuilt = true;
      } else if (!shelf.usable) {
        shelf.usable = parse_spec(item.kernel.name);
      }
    }
    ++shelf.counts[finding];
  }
  return shelf;
}

std::string shelf_text(const Shelf& shelf, const std::filesystem::path& directory) {
  if (shelf.counts.empty()) {
    std::error_code ignored;
    const bool exists = std::filesystem::exists(directory, ignored);
    return directory.string() + (exists ? " has no kernels" : " does not exist");
  }
  std::vector<std::string> parts;
  parts.reserve(shelf.counts.size());
  for (const auto& [finding, count] : shelf.counts)
    parts.push_back(fmt::format("{} {}", count, finding));
  return fmt::format("{} has kernels: {}", directory.string(), fmt::join(parts, ", "));
}

}  // namespace

std::vector<int> serving_architectures(int arch) {
  std::vector<int> architectures;
  for (int own = arch; own >= arch / 10 * 10; --own) architectures.push_back(own);
  return architectures;
}

bool is_outdated(const cache::Item& item) {
  try {
    cache::KernelEntry now = Builder::key(parse_spec(item.kernel.name), kOldestArch);
    now.arch = item.kernel.arch;
    return cache::file_name(now) != item.path.filename();
  } catch (const Error&) {
    return true;
  }
}

std::vector<Spec> tuned_variants(const std::set<std::string>& operations,
                                 const Directories& directories) {
  std::vector<Spec> specs;
  for (const auto& directory : directories) {
    try {
      for (const cache::Item& item : cache::list(directory, cache::Kind::tuning)) {
        if (operations.contains(item.tuning.operation))
          specs.push_back(parse_spec(item.tuning.kernel));
      }
    } catch (const Error& error) {
      log_line("tuning records left out: {}", error.what());
    }
  }
  return specs;
}

Stock take_stock(const Directories& directories, std::optional<int> arch, std::string_view name) {
  Stock stock;
  const auto target_in = [&](const std::filesystem::path& directory) {
    return fmt::format("{}--cache-dir {}", arch ? fmt::format("--arch sm_{} ", *arch) : "",
                       directory.empty() ? "DIR" : shell_word(directory));
  };
  // New kernels join those that were shipped: the last cache with any, else the first.
  stock.target = target_in(directories.empty() ? std::filesystem::path() : directories[0]);
  std::vector<std::string> findings;
  for (const auto& directory : directories) {
    try {
      const Shelf shelf = read_shelf(directory, arch, name);
      findings.push_back(shelf_text(shelf, directory));
      if (!stock.usable) stock.usable = shelf.usable;
      if (!shelf.counts.empty()) stock.target = target_in(directory);
      if (shelf.can_be_rebuilt)
        stock.rebuild = fmt::format("--from {} {}", shell_word(directory), target_in(directory));
    } catch (const Error& error) {
      findings.emplace_back(error.what());
    }
  }
  if (findings.empty()) findings.emplace_back("no cache directory is set");
  stock.findings = fmt::format("{}", fmt::join(findings, "; "));
  return stock;
}

}  // namespace ropejit
