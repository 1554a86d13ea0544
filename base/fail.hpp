#pragma once

#include <fmt/core.h>

#include "ropejit/error.hpp"

namespace ropejit {

// Out of line and cold, so that a check costs its callers one branch.
[[noreturn, gnu::cold, gnu::noinline]] inline void throw_error(ErrorCode code,
                                                               fmt::string_view format,
                                                               fmt::format_args args) {
  throw Error(code, fmt::vformat(format, args));
}

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw_error(code, format, fmt::make_format_args(args...));
}

/// Rejects a caller's argument.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(ErrorCode::invalid_argument, format, fmt::make_format_args(args...));
}

}  // namespace ropejit
