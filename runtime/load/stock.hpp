#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cache/inventory.hpp"
#include "generator/spec.hpp"

// What caches hold, as this release and a GPU see it. These read whole directories, so they are for
// commands and for errors.

namespace ropejit {

using Directories = std::vector<std::filesystem::path>;

/// Those whose code runs on `arch`, best first: sm_80 serves sm_86.
std::vector<int> serving_architectures(int arch);

/// Whether this release would look for an intact kernel under another key, and so miss it.
bool is_outdated(const cache::Item& item);

/// The variants of these operations that tuning records name, which a call prefers to the defaults.
std::vector<Spec> tuned_variants(const std::set<std::string>& operations,
                                 const Directories& directories);

struct Stock {
  std::optional<Spec> usable;  ///< The first kernel that serves.
  std::string findings;        ///< What each directory holds.
  /// The options of `rope-jit precompile` that rebuild what is there in vain; empty if nothing is.
  std::string rebuild;
  /// The --cache-dir at which new kernels belong, with the --arch.
  std::string target;
};

/// Looks for kernels that serve `arch`, or any without one. A `name` leaves out all other kernels.
Stock take_stock(const Directories& directories, std::optional<int> arch,
                 std::string_view name = {});

}  // namespace ropejit
