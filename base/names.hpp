#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string_view>

#include "base/fail.hpp"

namespace ropejit {

/// The value that is called `name`, where `names` are in the order of the values.
template <class Enum>
constexpr std::optional<Enum> find_named(std::span<const std::string_view> names,
                                         std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

/// The same for the value of `option`. Throws `Error`, with the names that there are.
template <class Enum>
Enum require_named(std::span<const std::string_view> names, std::string_view option,
                   std::string_view name) {
  const std::optional<Enum> found = find_named<Enum>(names, name);
  if (!found) refuse("{} is '{}'; use one of '{}'", option, name, fmt::join(names, "', '"));
  return *found;
}

}  // namespace ropejit
