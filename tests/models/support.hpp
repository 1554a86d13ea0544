#pragma once

#include <string>
#include <string_view>

#include <gtest/gtest.h>

#include "ropejit/model.hpp"

namespace ropejit::testing {

inline RopeDescription main_rope(std::string_view config, const RopeOptions& options = {}) {
  return parse_model(config, options).ropes.front();
}

/// Whether `action` throws an `Error` with this code whose message holds `words`.
template <class Action>
::testing::AssertionResult throws(const Action& action, std::string_view words, ErrorCode code) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (error.code() == code && message.find(words) != std::string_view::npos) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure()
           << "code " << static_cast<int>(error.code()) << ": " << message;
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

inline ::testing::AssertionResult refused(std::string_view config, std::string_view words,
                                          ErrorCode code = ErrorCode::invalid_argument) {
  return throws([&] { return parse_model(config); }, words, code);
}

/// A config of this type with `fields`, which are JSON members without their braces.
inline std::string config_of(const std::string& type, const std::string& fields) {
  return R"({"model_type": ")" + type + R"(", )" + fields + "}";
}

}  // namespace ropejit::testing
