#pragma once

#include <string>
#include <string_view>

#include <gtest/gtest.h>

#include "ropejit/model.hpp"
#include "tests/support/expect_error.hpp"

namespace ropejit::test {

inline RopeDescription main_rope(std::string_view config, const RopeOptions& options = {}) {
  return parse_model(config, options).ropes.front();
}

inline testing::AssertionResult refused(std::string_view config, std::string_view words,
                                        ErrorCode code = ErrorCode::invalid_argument) {
  return fails_with([&] { return parse_model(config); }, {words}, code);
}

/// A config of this type with `fields`, which are JSON members without their braces.
inline std::string config_of(const std::string& type, const std::string& fields) {
  return R"({"model_type": ")" + type + R"(", )" + fields + "}";
}

}  // namespace ropejit::test
