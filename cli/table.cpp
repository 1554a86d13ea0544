#include "cli/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

namespace ropejit::cli {
namespace {

std::string cell_text(const Json& value, int decimals) {
  if (value.is_null()) return "";
  if (value.is_string()) return value.get<std::string>();
  if (value.is_boolean()) return value.get<bool>() ? "yes" : "no";
  if (value.is_number() && decimals != Column::kWords) {
    return fmt::format("{:.{}f}", value.get<double>(), decimals);
  }
  if (!value.is_array()) return dump(value);
  std::vector<std::string> items;
  for (const Json& item : value) items.push_back(cell_text(item, decimals));
  return fmt::format("{}", fmt::join(items, ","));
}

std::string cell_text(const Json& row, const Column& column) {
  const std::string text = cell_text(row.value(column.key, Json()), column.decimals);
  return text.empty() ? "-" : printable(text);
}

std::string csv_field(const std::string& text) {
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  std::string field = "\"";
  for (const char c : text) field.append(c == '"' ? 2 : 1, c);
  return field + '"';
}

}  // namespace

Style style_of(const Arguments& arguments) {
  arguments.allow_one_of({"json", "csv"});
  if (arguments.has("json")) return Style::json;
  return arguments.has("csv") ? Style::csv : Style::text;
}

Table::Table(Style style, std::vector<Column> columns, std::FILE* stream)
    : style_(style), columns_(std::move(columns)), stream_(stream) {
  for (Column& column : columns_) column.width = std::max(column.width, column.title.size());
}

void Table::fit(const Json& rows) {
  for (const Json& row : rows) {
    for (Column& column : columns_) {
      column.width = std::max(column.width, cell_text(row, column).size());
    }
  }
}

void Table::add(const Json& row) {
  rows_.push_back(row);
  if (style_ != Style::text) return;
  std::vector<std::string> titles;
  std::vector<std::string> cells;
  for (const Column& column : columns_) {
    titles.push_back(column.title);
    cells.push_back(cell_text(row, column));
  }
  if (rows_.size() == 1) print_line(titles);
  print_line(cells);
}

void Table::add_all(const Json& rows) {
  fit(rows);
  for (const Json& row : rows) add(row);
}

void Table::finish(Json document, const std::string& key) const {
  if (style_ == Style::csv) print_csv();
  if (style_ != Style::json) return;
  document[key] = rows_;
  fmt::print(stream_, "{}\n", dump(document, 2));
}

void Table::print_line(const std::vector<std::string>& cells) const {
  std::string line;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    const Column& column = columns_[i];
    line += column.decimals == Column::kWords ? fmt::format("{:<{}}  ", cells[i], column.width)
                                              : fmt::format("{:>{}}  ", cells[i], column.width);
  }
  line.erase(line.find_last_not_of(' ') + 1);
  fmt::print(stream_, "{}\n", line);
}

void Table::print_csv() const {
  std::vector<std::string> keys;
  for (const Json& row : rows_) {
    for (const auto& field : row.items()) {
      if (std::count(keys.begin(), keys.end(), field.key()) == 0) keys.push_back(field.key());
    }
  }
  fmt::print(stream_, "{}\n", fmt::join(keys, ","));
  for (const Json& row : rows_) {
    std::vector<std::string> fields;
    fields.reserve(keys.size());
    for (const std::string& key : keys) {
      fields.push_back(csv_field(cell_text(row.value(key, Json()), Column::kWords)));
    }
    fmt::print(stream_, "{}\n", fmt::join(fields, ","));
  }
}

std::string dump(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string printable(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](unsigned char c) { return std::iscntrl(c) != 0; }, '?');
  return text;
}

}  // namespace ropejit::cli
