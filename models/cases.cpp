#include "models/cases.hpp"

#include <algorithm>
#include <string>

namespace ropejit::models {
namespace {

bool fits(const Json& value, const Json& wanted) {
  if (wanted.is_array()) return std::find(wanted.begin(), wanted.end(), value) != wanted.end();
  return wanted == true ? !value.is_null() && value != false : value == wanted;
}

}  // namespace

bool meets(const Field& config, const Json& conditions, const Json& row) {
  const Field defaults(row, "");
  for (const auto& [path, wanted] : conditions.items()) {
    const Field field = config.recorded_in(nullptr).at_path(path).otherwise(defaults[path]);
    // A switch must be one: the text "false" would count as set.
    if (defaults[path].json().is_boolean()) (void)field.flag_or(false);
    const Json value = field.json();
    if (!fits(value, wanted)) return false;
  }
  return true;
}

Json changed(Json row, const Json& changes) {
  const Json names = row.value("@names", Json::object());
  row.update(changes);
  for (const auto& [name, spellings] : names.items()) row["@names"].emplace(name, spellings);
  return row;
}

Json with_cases(const Json& row, const Field& config) {
  Json result = row;
  for (const Json& each : row.value("@cases", Json::array())) {
    if (!meets(config, each.at("@if"), row)) continue;
    for (const auto& condition : each.at("@if").items()) config.at_path(condition.key()).record();
    result = changed(result, each);
  }
  return result;
}

}  // namespace ropejit::models
