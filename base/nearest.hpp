#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/text.hpp"

// What a user may have meant by a name that does not exist.

namespace ropejit {

/// Lower case, with '_' for '-'.
inline std::string plain_word(std::string_view text) {
  std::string word = lowercase(std::string(text));
  std::replace(word.begin(), word.end(), '-', '_');
  return word;
}

inline std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (c == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

/// The entry of `known` that is the fewest edits away from `typed`. `known` is not empty.
inline std::string nearest(std::string_view typed, const std::vector<std::string>& known) {
  const std::string word = plain_word(typed);
  const auto distance = [&](const std::string& candidate) {
    const std::string plain = plain_word(candidate);
    // The start of a long name is nearer to it than to any short one.
    return plain.starts_with(word) && plain != word ? 1 : edit_distance(word, plain);
  };
  return *std::min_element(known.begin(), known.end(),
                           [&](const auto& a, const auto& b) { return distance(a) < distance(b); });
}

}  // namespace ropejit
