#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string_view>

#include "ropejit/error.hpp"

namespace ropejit::test {

/// Whether `action` throws an `Error` with this code whose message has all of `words`.
inline testing::AssertionResult fails_with(const std::function<void()>& action,
                                           std::initializer_list<std::string_view> words,
                                           ErrorCode code = ErrorCode::invalid_argument) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() != code)
      return testing::AssertionFailure() << "another code: " << error.what();
    for (const std::string_view word : words) {
      if (std::string_view(error.what()).find(word) == std::string_view::npos) {
        return testing::AssertionFailure() << "no '" << word << "' in: " << error.what();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace ropejit::test
