#pragma once

#include <cstdint>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "cli/arguments.hpp"

namespace ropejit::cli {

using Json = nlohmann::ordered_json;

inline constexpr Option kJsonOption{"json", nullptr, "print JSON"};
inline constexpr Option kCsvOption{"csv", nullptr, "print comma-separated values"};

enum class Style : std::uint8_t { text, json, csv };

Style style_of(const Arguments& arguments);

struct Column {
  static constexpr int kWords = -1;

  std::string key;
  std::string title;
  int decimals = kWords;  ///< Numbers stand to the right, and words to the left.
  std::size_t width = 0;
};

/// Rows of results. Text shows the columns; JSON and CSV hold every field of the rows.
class Table {
 public:
  Table(Style style, std::vector<Column> columns, std::FILE* stream = stdout);

  /// Widens the columns for these rows.
  void fit(const Json& rows);
  /// In the text style, prints the row at once.
  void add(const Json& row);
  /// Fits and adds.
  void add_all(const Json& rows);

  /// JSON is `document` with the rows under `key`.
  void finish(Json document, const std::string& key = "results") const;

  [[nodiscard]] const Json& rows() const { return rows_; }

 private:
  void print_line(const std::vector<std::string>& cells) const;
  void print_csv() const;

  Style style_;
  std::vector<Column> columns_;
  std::FILE* stream_;
  Json rows_ = Json::array();
};

/// JSON text. Bytes that are not UTF-8, as in some file names, become U+FFFD.
std::string dump(const Json& value, int indent = -1);

/// With '?' for each control character, which a terminal would obey.
std::string printable(std::string text);

}  // namespace ropejit::cli
