#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include <fmt/format.h>

namespace ropejit::models {

/// A field of `RopeOptions` as its users spell it: "--head-dim (Python: head_dim=)".
inline std::string option(std::string_view field) {
  std::string flag(field);
  std::replace(flag.begin(), flag.end(), '_', '-');
  return fmt::format("--{} (Python: {}=)", flag, field);
}

}  // namespace ropejit::models
