#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

#include "ropejit/error.hpp"

namespace ropejit::cli {

inline constexpr int kSuccess = 0;
inline constexpr int kFailure = 1;
inline constexpr int kBadUsage = 2;
inline constexpr int kInterrupted = 130;

/// The command line itself is wrong.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void misuse(fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::format(format, std::forward<Args>(args)...));
}

/// Runs library code that can fail only through what the user typed.
template <class Action>
decltype(auto) as_usage(const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

}  // namespace ropejit::cli
