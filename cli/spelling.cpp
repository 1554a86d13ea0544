#include "cli/spelling.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "base/names.hpp"
#include "base/text.hpp"
#include "base/torch_dtypes.hpp"
#include "cli/usage.hpp"
#include "runtime/cuda/nvrtc.hpp"

namespace ropejit::cli {
namespace {

using Units = std::map<std::string, double>;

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

std::size_t read_index(std::string_view option, std::string_view text,
                       std::span<const std::string_view> names) {
  const auto found = find_named<std::size_t>(names, plain_word(text));
  if (!found) misuse("--{} is '{}', but must be one of {}", option, text, fmt::join(names, ", "));
  return *found;
}

DType read_dtype(std::string_view option, std::string_view text, DTypeSet allowed) {
  static const std::map<std::string_view, std::string_view> aliases{
      {"f16", "fp16"},      {"half", "fp16"},        {"f32", "fp32"},          {"float", "fp32"},
      {"f64", "fp64"},      {"double", "fp64"},      {"fp8", "e4m3"},          {"fp8_e4m3", "e4m3"},
      {"fp8_e5m2", "e5m2"}, {"cfloat", "complex64"}, {"cdouble", "complex128"}};
  const std::string word = plain_word(text);
  const std::string_view name = without_prefix(word, "torch.");
  std::optional<DType> dtype = torch_dtype_named(name);
  if (!dtype) dtype = dtype_named(aliases.contains(name) ? aliases.at(name) : name);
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
