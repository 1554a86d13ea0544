#include "models/recognise.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include <fmt/ranges.h>

#include "base/fail.hpp"
#include "models/cases.hpp"

namespace ropejit::models {
namespace {

constexpr std::array kLanguageKeys = {
    "text_config", "llm_config",     "language_config", "language_model_config",   "lm_config",
    "llm_cfg",     "thinker_config", "decoder_config",  "transformer_layer_config"};

std::vector<std::string> keys_of_objects(const Field& config) {
  std::vector<std::string> keys;
  if (!config) return keys;
  for (const auto& [key, value] : config.object().items()) {
    if (value.is_object()) keys.push_back(key);
  }
  return keys;
}

std::string type_of_format(const Field& config, const Families& families) {
  const std::string stated = stated_type(config);
  const auto present = [&](const Json& key) { return config.mentions(key.get<std::string>()); };
  for (const Json& format : families.table(".formats").value("@formats", Json::array())) {
    const Json called = format.value("called", Json::array());
    if (!stated.empty() && std::find(called.begin(), called.end(), stated) == called.end())
      continue;
    const Json any = format.value("any", Json::array());
    if (meets(config, format.at("@if"), Json::object()) &&
        (any.empty() || std::any_of(any.begin(), any.end(), present))) {
      return format.at("type").get<std::string>();
    }
  }
  return "";
}

// The only one of `keys`, or an empty string for none.
std::string only_one(const std::vector<std::string>& keys) {
  if (keys.size() > 1) {
    refuse("{} and {} may each be the main model; pass the one that you mean as the config",
           shown(keys[0]), shown(keys[1]));
  }
  return keys.empty() ? "" : keys.front();
}

}  // namespace

// Wan's own format has both fields, and a task such as "t2v" for its model_type.
std::string stated_type(const Field& config) {
  return config["_class_name"].otherwise(config["model_type"]).text_or("");
}

std::string type_of_architecture(const Field& config, const Families& families) {
  const Json classes = config["architectures"].json();
  if (!classes.is_array() || classes.empty() || !classes[0].is_string()) return "";
  return families.type_of_class(classes[0].get<std::string>());
}

std::string recognised_type(const Field& config, const Families& families) {
  if (std::string format = type_of_format(config, families); !format.empty()) return format;
  std::string stated = stated_type(config);
  // In a config without sizes the architecture may be another model's: a draft model for
  // speculative decoding names its target there.
  if (families.find(stated) || !(holds_heads(config) || config["text_config"])) return stated;
  const std::string by_class = type_of_architecture(config, families);
  return by_class.empty() ? stated : by_class;
}

std::string language_key(const Field& config) {
  for (const char* key : kLanguageKeys) {
    if (config[key].is_object()) return key;
  }
  return "";
}

std::string key_of_fields(const Field& config, const std::string& type, const Json& row) {
  const std::string tower = row.value("@tower", "");
  std::string usual = tower == "text" ? language_key(config) : tower + "_config";
  if (config[usual].is_object()) return usual;
  if (holds_heads(config)) return "";
  std::vector<std::string> keys = keys_of_objects(config);
  const auto typed = [&](const std::string& key) { return config[key]["model_type"].is(type); };
  const bool any_typed = std::ranges::any_of(keys, typed);
  std::erase_if(keys, [&](const std::string& key) {
    return any_typed ? !typed(key) : !holds_heads(config[key]) || key == "vision_config";
  });
  return only_one(keys);
}

std::optional<Json> wrapper_row(const Field& config, const Families& families) {
  Json parts = Json::object();
  std::vector<std::string> language_models;
  std::string main = language_key(config);
  for (const std::string& key : keys_of_objects(config)) {
    const Field part = config[key];
    const bool typed = part["model_type"].json().is_string();
    if (key != main && key != "vision_config" && !(typed && holds_heads(part))) continue;
    const std::string type = recognised_type(part, families);
    const std::optional<Json> row = families.find(type);
    if (key == main && !row && language_key(part).empty()) return std::nullopt;
    parts[key] = Json::array({type});
    if (row && row->value("@tower", "") == "text") language_models.push_back(key);
  }
  // A config with heads of its own is the model itself, whatever others it holds.
  if (main.empty() && !holds_heads(config)) main = only_one(language_models);
  if (main.empty()) return std::nullopt;
  return std::make_optional<Json>(Json{{"@parts", parts}, {"@main", main}});
}

}  // namespace ropejit::models
