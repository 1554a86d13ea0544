#include "cli/spelling.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <numeric>

#include "base/names.hpp"
#include "base/text.hpp"
#include "cli/usage.hpp"
#include "runtime/cuda/nvrtc.hpp"

namespace ropejit::cli {
namespace {

using Units = std::map<std::string, double>;

std::size_t edit_distance(std::string_view a, std::string_view b) {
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

/// A number that is not negative, times the unit that follows it.
std::optional<double> quantity(std::string_view text, const Units& units) {
  double number = 0.0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || !std::isfinite(number) || number < 0.0) return std::nullopt;
  std::string suffix = lowercase(std::string(text.substr(end - text.data())));
  std::erase(suffix, ' ');
  const auto unit = units.find(suffix);
  if (unit == units.end() || unit->second == 0.0) return std::nullopt;
  return number * unit->second;
}

std::string_view without_prefix(std::string_view text, std::string_view prefix) {
  return text.substr(text.starts_with(prefix) ? prefix.size() : 0);
}

}  // namespace

std::string nearest(std::string_view typed, const std::vector<std::string>& known) {
  const std::string word = plain_word(typed);
  const auto distance = [&](const std::string& candidate) {
    const std::string plain = plain_word(candidate);
    // The start of a long name is nearer to it than to any short one.
    return plain.starts_with(word) && plain != word ? 1 : edit_distance(word, plain);
  };
  return *std::min_element(known.begin(), known.end(),
                           [&](const auto& a, const auto& b) { return distance(a) < distance(b); });
}

std::int64_t read_integer(std::string_view option, std::string_view text, std::int64_t least,
                          std::int64_t most) {
  const auto value = parse_integer<std::int64_t>(text);
  if (!value || *value < least || *value > most) {
    misuse("--{} is '{}', but must be a whole number from {} to {}", option, text, least, most);
  }
  return *value;
}

double read_real(std::string_view option, std::string_view text) {
  const std::optional<double> value = quantity(text, {{"", 1.0}});
  if (!value) misuse("--{} is '{}', but must be a positive number", option, text);
  return *value;
}

std::string plain_word(std::string_view text) {
  std::string word = lowercase(std::string(text));
  std::replace(word.begin(), word.end(), '-', '_');
  return word;
}

std::size_t read_index(std::string_view option, std::string_view text,
                       std::span<const std::string_view> names) {
  const auto found = find_named<std::size_t>(names, plain_word(text));
  if (!found) misuse("--{} is '{}', but must be one of {}", option, text, fmt::join(names, ", "));
  return *found;
}

DType read_dtype(std::string_view option, std::string_view text, DTypeSet allowed) {
  static const std::map<std::string_view, std::string_view> aliases{
      {"float16", "fp16"},       {"f16", "fp16"},          {"half", "fp16"},
      {"bfloat16", "bf16"},      {"float32", "fp32"},      {"f32", "fp32"},
      {"float", "fp32"},         {"float64", "fp64"},      {"f64", "fp64"},
      {"double", "fp64"},        {"fp8", "e4m3"},          {"fp8_e4m3", "e4m3"},
      {"float8_e4m3fn", "e4m3"}, {"fp8_e5m2", "e5m2"},     {"float8_e5m2", "e5m2"},
      {"cfloat", "complex64"},   {"cdouble", "complex128"}};
  const std::string word = plain_word(text);
  const std::string_view name = without_prefix(word, "torch.");
  const std::optional<DType> dtype = dtype_named(aliases.contains(name) ? aliases.at(name) : name);
  if (!dtype || !allowed.has(*dtype)) {
    misuse("--{} is '{}', but must be {}", option, text, allowed.text());
  }
  return *dtype;
}

int read_arch(std::string_view option, std::string_view text) {
  const std::string word = plain_word(text);
  std::string digits(without_prefix(without_prefix(without_prefix(word, "compute"), "sm"), "_"));
  // The kernels use no feature that these suffixes ask for.
  for (const std::string_view suffix : {"+ptx", "a", "f"}) {
    if (digits.ends_with(suffix)) digits.resize(digits.size() - suffix.size());
  }
  if (digits.size() > 2 && digits[digits.size() - 2] == '.') digits.erase(digits.size() - 2, 1);
  const std::optional<int> arch = parse_integer<int>(digits);
  if (!arch || *arch < kOldestArch || *arch > kLargestArch) {
    misuse("--{} is '{}', but must be sm_{} or later, written as sm_90, 90 or 9.0", option, text,
           kOldestArch);
  }
  return *arch;
}

std::int64_t read_bytes(std::string_view option, std::string_view text) {
  Units units{{"", 1.0}, {"b", 1.0}};
  int power = 0;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    units[prefix] = units[prefix + "b"] = std::pow(1000.0, ++power);
    units[prefix + "ib"] = std::pow(1024.0, power);
  }
  const std::optional<double> bytes = quantity(text, units);
  if (!bytes) misuse("--{} is '{}', but must be a size such as 500M or 2GiB", option, text);
  return static_cast<std::int64_t>(std::min(*bytes, 1e18));
}

double read_seconds(std::string_view option, std::string_view text, double bare_unit) {
  const Units units{{"", bare_unit}, {"ms", 0.001}, {"s", 1},     {"m", 60},
                    {"min", 60},     {"h", 3600},   {"d", 86400}, {"w", 7 * 86400}};
  const std::optional<double> seconds = quantity(text, units);
  if (!seconds) misuse("--{} is '{}', but must be a time such as 90s, 5m or 30d", option, text);
  return *seconds;
}

double read_age(std::string_view option, std::string_view text) {
  if (text.substr(0, text.find_last_not_of(' ') + 1).ends_with('M')) {
    misuse(
        "--{} is '{}', which may mean minutes or months; write 1m for a minute, or 30d for a month",
        option, text);
  }
  return read_seconds(option, text, 0);
}

std::string bytes_text(std::int64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  const int power = bytes < 1'000'000 ? 1 : bytes < 1'000'000'000 ? 2 : 3;
  return fmt::format("{:.1f} {}B", static_cast<double>(bytes) / std::pow(1000.0, power),
                     "kMG"[power - 1]);
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace ropejit::cli
