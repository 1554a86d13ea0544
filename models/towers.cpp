#include "models/towers.hpp"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "base/fail.hpp"
#include "models/option.hpp"
#include "models/recognise.hpp"

namespace ropejit::models {
namespace {

// Real models nest three levels deep. The limit stops a file that names a wrapper as its own part.
constexpr int kMostLevels = 6;

// An entry of "@parts", with what the config has there.
struct Part {
  std::string key;
  Field config;
  std::vector<std::string> words;

  [[nodiscard]] bool is(std::string_view word) const {
    return std::find(words.begin() + 1, words.end(), word) != words.end();
  }
  [[nodiscard]] std::string type(const Families& families) const {
    if (!is("open")) return words.front();
    // Some files give a part the type of the model that it was taken from.
    const std::string given = config["model_type"].text_or(words.front());
    const Json whole = families.find(given).value_or(Json::object());
    const Json own = whole.value("@parts", Json::object()).value(key, Json());
    return own.is_null() || config[key] ? given : own.front().get<std::string>();
  }
  [[nodiscard]] std::string name() const { return key.substr(0, key.rfind("_config")); }
};

Part part_of(const Tower& whole, const std::string& key) {
  return {key, whole.config[key], whole.row.at("@parts").at(key).get<std::vector<std::string>>()};
}

void add_defaults(Tower& tower, const Tower& whole, const Part& part) {
  const Json defaults =
      whole.row.value("@defaults", Json::object()).value(part.key, Json::object());
  for (const auto& [name, value] : defaults.items()) {
    if (tower.known && tower.row.contains(name)) tower.row[name] = value;
  }
}

// The key of the part that is the main tower; empty if `whole` is that itself.
std::string main_key(const Tower& whole) {
  if (!whole.row.contains("@parts") || whole.row.contains("@tower")) return "";
  return whole.row.value("@main", "text_config");
}

std::string root_type(const Field& root, const Families& families, const RopeOptions& options) {
  if (options.model_type.empty()) return recognised_type(root, families);
  if (!families.find(options.model_type)) {
    fail(ErrorCode::unsupported,
         "{} is {}, which is not a known type; `rope-jit describe --list-types` lists those",
         option("model_type"), shown(options.model_type));
  }
  return options.model_type;
}

bool is_tower(const std::string& type, const Families& families) {
  return families.find(type).value_or(Json::object()).contains("@tower");
}

std::string unknown_type(const std::string& type) {
  return type.empty() ? "the config has no model_type or _class_name"
                      : fmt::format("model type {} is unknown", shown(type));
}

Tower make_main(const Field& config, const std::string& type, const Families& families,
                const RopeOptions& options) {
  Tower tower{.type = type, .config = config};
  if (const std::optional<Json> row = families.find(type)) {
    if (row->contains("@no_rope")) fail(ErrorCode::unsupported, "{} has no RoPE of its own", type);
    if (const Field reason = Fields(config, *row)["@unsupported"]) {
      fail(ErrorCode::unsupported, "{} is not supported: {}", type, refusal(reason.text_or("")));
    }
    tower.row = *row;
  } else if (const std::optional<Json> wrapper = wrapper_row(config, families)) {
    tower.row = *wrapper;
  } else if (options.pairing) {
    tower.row = families.row(".unknown");
    tower.known = false;
  } else {
    fail(ErrorCode::unsupported,
         "{}, so rope-jit cannot tell how its channels are paired; pass {}, name a known type "
         "that it follows with {}, or {}",
         unknown_type(type), kPairingOption, option("model_type"), kTryPatch);
  }
  return tower;
}

// Where a wrapper lacks its main part, that part's fields may stand under another key or at the top
// level. transformers would ignore them and build a default model, which the file cannot mean.
Tower main_part(const Tower& whole, Part part, const Families& families,
                const RopeOptions& options) {
  const Field& top = whole.config;
  if (!part.config && part.is("flat"))
    return make_main(top, part.type(families), families, options);
  if (const std::string key = language_key(top); !part.config && part.key == "text_config") {
    if (!key.empty() && !whole.row.at("@parts").contains(key)) part.config = top[key];
  }
  if (!part.config && holds_heads(top)) {
    if (const std::string by_class = type_of_architecture(top, families);
        is_tower(by_class, families)) {
      return make_main(top, by_class, families, options);
    }
    // Without a theta, such a file is an excerpt.
    if (!part.is("open") && (top["rope_theta"] || top["rope_parameters"])) {
      return make_main(top, part.type(families), families, options);
    }
  }
  if (!part.config && (part.is("needed") || holds_heads(top))) {
    refuse("{} is missing; add it, name the language model's type with {}, or {}",
           part.config.name(), option("model_type"), kTryPatch);
  }
  Tower tower = make_main(part.config, part.type(families), families, options);
  add_defaults(tower, whole, part);
  return tower;
}

// A type that is no wrapper may still have its fields one level down.
void find_fields(Tower& tower, const Families& families, const RopeOptions& options) {
  const Field top = tower.config;
  const bool named = !options.model_type.empty() && tower.type != stated_type(top);
  if (named) {
    for (std::string key; !(key = key_of_fields(tower.config, tower.type, tower.row)).empty();) {
      tower.config = tower.config[key];
    }
  } else if (const std::string key = language_key(top);
             key == "text_config" || (!key.empty() && !holds_heads(top))) {
    const std::string own = stated_type(top[key]);
    if (is_tower(own, families) && options.model_type.empty())
      tower = make_main(top[key], own, families, options);
    tower.config = top[key];
  }
}

// NOLINTNEXTLINE(misc-no-recursion): to kMostLevels.
void add_parts(std::vector<Tower>& towers, const Tower& whole, const Families& families,
               int level) {
  const std::string prefix = whole.name.empty() ? "" : whole.name + "_";
  const Json parts = whole.row.value("@parts", Json::object());
  for (const auto& [key, words] : parts.items()) {
    const Part part = part_of(whole, key);
    if (prefix.empty() && key == main_key(whole)) continue;
    if (!part.config && part.is("optional")) continue;
    Tower tower{.name = prefix + part.name(), .config = part.config};
    try {
      tower.type = part.type(families);
      const std::optional<Json> row = families.find(tower.type);
      if (!row) refuse("{}", refusal(unknown_type(tower.type)));
      if (row->contains("@no_rope")) continue;
      if (!part.config && part.is("needed")) refuse("{} is missing", part.config.name());
      if (level == kMostLevels) refuse("its parts nest more than {} deep", kMostLevels);
      tower.row = *row;
      add_defaults(tower, whole, part);
      if (main_key(tower).empty()) towers.push_back(tower);
      add_parts(towers, tower, families, level + 1);
    } catch (const Error& error) {
      tower.failure = error.what();
      towers.push_back(tower);
    }
  }
}

}  // namespace

std::vector<Tower> find_towers(const Field& config, const Families& families,
                               const RopeOptions& options) {
  Tower tower = make_main(config, root_type(config, families, options), families, options);
  std::vector<Tower> towers(1);
  if (!tower.known && config["vision_config"]) {
    towers.push_back({.name = "vision", .failure = refusal("the model type is unknown")});
  }
  const bool wrapper = !main_key(tower).empty();
  if (!wrapper && (!tower.row.contains("@parts") || !options.model_type.empty())) {
    find_fields(tower, families, options);
  }

  std::string name;
  std::vector<Field> idle;
  for (int level = 1;; ++level) {
    if (level == kMostLevels) refuse("the config's parts nest more than {} deep", kMostLevels);
    add_parts(towers, tower, families, level);
    const std::string key = main_key(tower);
    if (key.empty()) break;
    for (const std::string& each : tower.row.value("@idle", std::vector<std::string>())) {
      idle.push_back(tower.config[each]);
    }
    const Part part = part_of(tower, key);
    tower = main_part(tower, part, families, options);
    name = part.name();
  }
  tower.name = name.empty() || !tower.known ? tower.row.value("@tower", "") : name;
  if (!wrapper && tower.type != stated_type(config) && tower.type != stated_type(tower.config)) {
    tower.known = false;
  }
  tower.idle = std::move(idle);
  towers.front() = std::move(tower);
  return towers;
}

}  // namespace ropejit::models
