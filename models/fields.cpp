#include "models/fields.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <utility>

#include "base/fail.hpp"
#include "models/option.hpp"

namespace ropejit::models {
namespace {

// Far above any real size or length, and low enough that sums and doubles of it are exact.
constexpr double kLargestInteger = 0x1p40;
constexpr std::size_t kMostElements = 4096;

using Synonyms = std::array<const char*, 5>;

constexpr Synonyms kHeadCounts = {"num_attention_heads", "num_heads", "n_heads", "n_head"};
constexpr Synonyms kHeadSizes = {"head_dim", "attention_head_dim", "kv_channels", "d_head",
                                 "head_size"};
// A file that holds a size under any of these names never gets the class's default for it.
constexpr std::array kSynonyms = {
    kHeadCounts, kHeadSizes, Synonyms{"hidden_size", "dim", "d_model", "n_embd"},
    Synonyms{"num_key_value_heads", "num_kv_heads", "n_kv_heads"},
    Synonyms{"rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon"}};

bool is_given(const Field& config, const char* name) {
  return name != nullptr && config[name].is_number();
}

}  // namespace

Field::Field(const Json& value, std::string name, Readings* readings)
    : value_(value.is_null() ? nullptr : &value), name_(std::move(name)), readings_(readings) {}

Field Field::recorded_in(Readings* readings) const {
  Field field = *this;
  field.readings_ = readings;
  return field;
}

void Field::record() const {
  if (*this && readings_ != nullptr) readings_->emplace(name_, *value_);
}

void Field::must_be(const std::string& expected) const {
  refuse("{} is {}, but must be {}", name_, *this ? shown(*value_) : "missing", expected);
}

bool Field::is(const Json& value) const {
  record();
  return *this && *value_ == value;
}

const Json& Field::object() const {
  if (!is_object()) must_be("an object");
  return *value_;
}

Json Field::json() const {
  record();
  return *this ? *value_ : Json();
}

Field Field::at_path(const std::string& path) const {
  const std::size_t dot = path.find('.');
  const Field outer = (*this)[path.substr(0, dot)];
  return dot == std::string::npos ? outer : outer[path.substr(dot + 1)];
}

bool Field::mentions(const std::string& key) const { return *this && object().contains(key); }

Field Field::operator[](const std::string& key) const {
  static const Json absent;
  return {mentions(key) ? value_->at(key) : absent, name_.empty() ? key : name_ + "." + key,
          readings_};
}

std::vector<std::string> Field::keys() const {
  std::vector<std::string> keys;
  if (!*this) return keys;
  if (!is_object() || value_->size() > kMostElements) {
    must_be(fmt::format("an object of at most {} members", kMostElements));
  }
  for (const auto& member : value_->items()) keys.push_back(member.key());
  return keys;
}

std::vector<Field> Field::elements() const {
  if (!*this || !value_->is_array() || value_->size() > kMostElements) {
    must_be(fmt::format("a list of at most {} items", kMostElements));
  }
  record();
  std::vector<Field> elements;
  for (const Json& element : *value_) {
    elements.emplace_back(element, fmt::format("{}[{}]", name_, elements.size()));
  }
  return elements;
}

double Field::number() const {
  if (!*this || !value_->is_number()) must_be("a finite number");
  record();
  return value_->get<double>();
}

std::int64_t Field::integer(std::int64_t least) const {
  const double value = *this && value_->is_number() ? value_->get<double>() : std::nan("");
  if (value != std::floor(value) || value < static_cast<double>(least) || value > kLargestInteger) {
    must_be(fmt::format("a whole number from {} to 2^40", least));
  }
  record();
  return static_cast<std::int64_t>(value);
}

bool Field::flag_or(bool fallback) const {
  if (*this && !value_->is_boolean()) must_be("true or false");
  record();
  return *this ? value_->get<bool>() : fallback;
}

std::string Field::text_or(const std::string& fallback) const {
  if (*this && !value_->is_string()) must_be("a string");
  record();
  return *this ? value_->get<std::string>() : fallback;
}

bool holds_heads(const Field& config) {
  const auto given = [&](const char* name) { return is_given(config, name); };
  return std::ranges::any_of(kHeadCounts, given) || std::ranges::any_of(kHeadSizes, given);
}

Fields::Fields(Field config, const Json& row, Layers layers)
    : config_(std::move(config)), row_(row, ""), layers_(std::move(layers)) {}

std::int64_t Fields::times(const char* name) const {
  const Field factor = row_["@times"][name];
  return factor ? factor.integer() : 1;
}

bool Fields::is_set(const std::string& name) const {
  const Field field = config_[name].otherwise(row_[name]);
  if (row_[name].is(true) || row_[name].is(false)) return field.flag_or(false);
  return field && !field.recorded_in(nullptr).is(false);
}

// A 0 stands for a layer without RoPE.
Field Fields::of_these_layers(const Field& list) const {
  if (!list.is_list()) return list;
  const std::vector<std::size_t>& indices = layers_.indices;
  Field common;
  std::size_t index = 0;
  for (const Field& value : list.elements()) {
    const bool ours = indices.empty() || std::binary_search(indices.begin(), indices.end(), index);
    ++index;
    if (!ours || value.number_or(0) == 0) continue;
    if (common && common.number() != value.number()) {
      fail(ErrorCode::unsupported, "{} is {} and {} is {}, but layers of one type must agree; {}",
           common.name(), common.number(), value.name(), value.number(), kTryPatch);
    }
    common = value;
  }
  return common;
}

Field Fields::given(const std::string& name) const {
  if (Field own = layers_.settings[name]) return own;
  const Field spellings = row_["@names"][name];
  if (!spellings) return config_[name];
  for (const Field& spelling : spellings.elements()) {
    const std::string path = spelling.text_or("");
    Field field = config_.at_path(path.substr(0, path.find('[')));
    if (path.ends_with("[]")) field = of_these_layers(field);
    if (field) return field;
  }
  return {};
}

Field Fields::under_other_name(std::string_view name) const {
  const Json idle = row_["@idle"].json();
  const auto is_name = [&](const char* other) { return other != nullptr && other == name; };
  for (const Synonyms& names : kSynonyms) {
    if (std::ranges::none_of(names, is_name)) continue;
    for (const char* other : names) {
      // A name that the row lists has a meaning of its own.
      if (!is_given(config_, other) || reads(other)) continue;
      if (std::find(idle.begin(), idle.end(), other) == idle.end()) return config_[other];
    }
  }
  return {};
}

bool Fields::counts(const char* name) const {
  if (!reads(name)) return false;
  const std::string needed = row_["@when"][name].text_or("");
  const std::string rival = row_["@unless"][name].text_or("");
  return (needed.empty() || is_set(needed)) && (rival.empty() || !is_set(rival));
}

Field Fields::first(Names names, bool null_takes_default) const {
  for (const char* name : names) {
    if (!counts(name)) continue;
    if (name[0] != '@') {
      if (Field field = given(name)) return field;
      if (!null_takes_default && config_.mentions(name)) continue;
      if (Field field = under_other_name(name)) return field;
    }
    if (Field standard = row_[name]) return standard;
  }
  return {};
}

}  // namespace ropejit::models
