#include "models/families.hpp"

#include <algorithm>
#include <string_view>

#include "base/text.hpp"
#include "ropejit/model.hpp"

namespace ropejit::models {
namespace {

constexpr std::pair<std::string_view, std::string_view> kFamilyFiles[] = {
#include "families.inc"
};

std::string letters_of(std::string name) {
  std::erase_if(name, [](char letter) { return letter == '_' || letter == '-'; });
  return lowercase(name);
}

}  // namespace

const Families& Families::built_in() {
  static const Families table = [] {
    Json rows = Json::object();
    for (const auto& [name, text] : kFamilyFiles) {
      rows.update(Json::parse(text, nullptr, true, /*ignore_comments=*/true));
    }
    return Families(std::move(rows));
  }();
  return table;
}

Json Families::row(const std::string& name) const {
  Json complete = rows_.at(name);
  for (const Json* base = &rows_.at(name); base->contains("@like");) {
    base = &rows_.at(base->at("@like").get<std::string>());
    for (const auto& [key, value] : base->items()) complete.emplace(key, value);
  }
  return complete;
}

std::optional<Json> Families::find(const std::string& type) const {
  if (type.starts_with('.') || !rows_.contains(type)) return std::nullopt;
  Json found = row(type);
  const Json checked = table(".checked");
  for (const auto& [release, types] : checked.items()) {
    if (std::find(types.begin(), types.end(), type) != types.end()) found["@checked"] = release;
  }
  if (const auto recorded = rows_.find(".kernels");
      recorded != rows_.end() && recorded->contains(type)) {
    const Json& own = recorded->at(type);
    found["@kernels"] = own.is_string() ? recorded->at(own.get<std::string>()) : own;
  }
  return std::make_optional<Json>(std::move(found));
}

std::string Families::type_of_class(const std::string& name) const {
  const std::string stem = letters_of(name.substr(0, name.rfind("For")));
  for (const auto& [type, own] : rows_.items()) {
    if (!type.starts_with('.') && letters_of(type) == stem) return type;
  }
  return "";
}

Json Families::table(const std::string& name) const { return rows_.value(name, Json::object()); }

std::vector<std::string> Families::types() const {
  std::vector<std::string> names;
  for (const auto& [name, own] : rows_.items()) {
    if (!name.starts_with('.') && !own.contains("@no_rope")) names.push_back(name);
  }
  return names;
}

}  // namespace ropejit::models

std::vector<std::string> ropejit::known_model_types() {
  return models::Families::built_in().types();
}
