#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "ropejit/error.hpp"

namespace ropejit::models {

template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> message, Arguments&&... arguments) {
  throw Error(ErrorCode::invalid_argument,
              fmt::format(message, std::forward<Arguments>(arguments)...));
}

/// A field of `RopeOptions` as its users spell it: "--head-dim (Python: head_dim=)".
inline std::string option(std::string_view field) {
  std::string flag(field);
  std::replace(flag.begin(), flag.end(), '_', '-');
  return fmt::format("--{} (Python: {}=)", flag, field);
}

}  // namespace ropejit::models
