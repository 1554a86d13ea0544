#include "models/families.hpp"

#include <string_view>
#include <utility>
#include <vector>

#include "ropejit/model.hpp"

namespace ropejit::models {
namespace {

constexpr std::pair<std::string_view, std::string_view> kFamilyFiles[] = {
#include "families.inc"
};

const Json& families() {
  static const Json table = [] {
    const Json rows = Json::parse(kFamilyFiles[0].second, nullptr, true, /*ignore_comments=*/true);
    Json complete = rows;
    for (Json& row : complete) {
      for (const Json* base = &row; base->contains("@like");) {
        base = &rows.at(base->at("@like").get<std::string>());
        for (const auto& [key, value] : base->items()) row.emplace(key, value);
      }
    }
    return complete;
  }();
  return table;
}

}  // namespace

const Json* find_family(const std::string& name) {
  const auto row = families().find(name);
  return row == families().end() ? nullptr : &*row;
}

const Json* find_model_type(const std::string& name) {
  return name.starts_with('.') ? nullptr : find_family(name);
}

}  // namespace ropejit::models

std::vector<std::string> ropejit::known_model_types() {
  std::vector<std::string> names;
  for (const auto& [name, row] : models::families().items()) {
    if (!name.starts_with('.') && !row.contains("@no_rope")) names.push_back(name);
  }
  return names;
}
