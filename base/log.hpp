#pragma once

#include <fmt/core.h>

#include <chrono>
#include <cstdio>
#include <string>

namespace ropejit {

/// One line on stderr, in one write, so that lines of threads and ranks do not mix.
template <class... Args>
void log_line(fmt::format_string<Args...> format, Args&&... args) {
  const std::string text = fmt::vformat(format, fmt::make_format_args(args...));
  std::fputs(fmt::format("rope-jit: {}\n", text).c_str(), stderr);
}

class Stopwatch {
 public:
  [[nodiscard]] double milliseconds() const {
    return std::chrono::duration<double, std::milli>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace ropejit
