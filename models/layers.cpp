#include "models/layers.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <set>
#include <utility>

#include "base/text.hpp"
#include "models/cases.hpp"

namespace ropejit::models {
namespace {

// The layer types that rope parameters are keyed by; none if they hold for all layers.
std::vector<std::string> keyed_layers(const Field& parameters) {
  if (parameters["rope_type"] || parameters["type"] || parameters["rope_theta"]) return {};
  std::vector<std::string> names = parameters.keys();
  std::erase_if(names, [&](const std::string& name) {
    return !parameters[name].is_object() || parameters[name].mentions("__float__");
  });
  return names;
}

Field all_parameters(const Fields& fields) {
  if (!fields.reads("rope_parameters")) return {};
  const Field legacy = fields.config()["rope_scaling"];
  return legacy.keys().empty() ? fields["rope_parameters"] : legacy;
}

std::vector<std::string> layer_types(const Field& config) {
  std::vector<std::string> types;
  if (const Field list = config["layer_types"]) {
    for (const Field& type : list.elements()) types.push_back(type.text_or(""));
  }
  return types;
}

// What per_layer_config, which goes by layer index, sets for the layers of this type.
Field layer_settings(const Field& config, const std::string& layer) {
  if (layer.empty()) return {};
  const Field settings = config["per_layer_config"];
  const std::vector<std::string> types = layer_types(config);
  for (const std::string& key : settings.keys()) {
    const std::size_t index = parse_integer<std::size_t>(key).value_or(types.size());
    if (index < types.size() && types[index] == layer) return settings[key];
  }
  return {};
}

bool scales_some_layers_only(const Fields& fields) {
  const Field scaled = fields["rope_scaling_layers"];
  if (!scaled) return false;
  const std::int64_t layers = fields["num_hidden_layers"].integer();
  std::set<std::int64_t> indices;
  for (const Field& index : scaled.elements()) indices.insert(index.integer(0));
  return std::distance(indices.begin(), indices.lower_bound(layers)) < layers;
}

// One entry of "@scaling": a constant, or the first of a list that the config has a value for.
Json parameter_from(const Field& config, const Json& sources) {
  if (!sources.is_array()) return sources;
  for (const Json& source : sources) {
    if (!source.is_string()) return source;
    const auto& path = source.get_ref<const std::string&>();
    const bool inverse = path.starts_with("1/");
    const Field field = config.at_path(path.substr(inverse ? 2 : 0));
    if (field) return inverse ? Json(1 / field.number()) : field.json();
  }
  return nullptr;
}

}  // namespace

std::vector<Json> layer_rows(const Tower& tower) {
  const Fields fields(tower.config, tower.row);
  std::vector<Json> changes = tower.row.value("@layers", std::vector<Json>());
  if (scales_some_layers_only(fields)) {
    changes = {{{"@name", "scaled"}}, {{"@name", "unscaled"}, {"@unscaled", true}}};
  }
  if (changes.empty()) {
    for (const std::string& name : keyed_layers(all_parameters(fields))) {
      changes.push_back({{"@name", name}});
    }
  }
  if (changes.empty()) return {tower.row};

  const std::vector<std::string> used = layer_types(tower.config);
  const auto unused = [&](const Json& change) {
    return std::find(used.begin(), used.end(), change.at("@name").get<std::string>()) == used.end();
  };
  if (!std::all_of(changes.begin(), changes.end(), unused)) {
    // The parameters of a layer type that no layer has count as read.
    const Field parameters = all_parameters(fields);
    for (const Json& change : changes) {
      if (unused(change)) parameters[change.at("@name").get<std::string>()].record();
    }
    std::erase_if(changes,
                  [&](const Json& each) { return unused(each) && each.at("@name") != "indexer"; });
  }
  std::vector<Json> rows;
  rows.reserve(changes.size());
  for (const Json& change : changes) rows.push_back(changed(tower.row, change));
  return rows;
}

Fields layer_fields(const Field& config, const Json& row) {
  const std::string layer = row.value("@name", "");
  const std::vector<std::string> types =
      layer.empty() ? std::vector<std::string>() : layer_types(config);
  Layers layers{.settings = layer_settings(config, layer)};
  for (std::size_t index = 0; index < types.size(); ++index) {
    if (types[index] == layer) layers.indices.push_back(index);
  }
  return {config, row, std::move(layers)};
}

// Parameters that are not keyed by layer type hold for the layers that the family scales. A
// rope_scaling beside keyed rope_parameters overrides their keys.
Field layer_parameters(const Fields& fields, Json& merged, Readings& readings) {
  if (const Field own = fields["@scaling"]) {
    for (const auto& [name, sources] : own.object().items()) {
      merged[name] = parameter_from(fields.config(), sources);
    }
    return {merged, merged.at("rope_type").get<std::string>()};
  }
  const std::string layer = fields["@name"].text_or("");
  Field all = all_parameters(fields);
  if (!keyed_layers(all).empty()) return all[layer];
  const Field keyed = fields["rope_parameters"];
  Field own = !layer.empty() && !keyed_layers(keyed).empty() ? keyed[layer] : Field();
  if (fields["@unscaled"]) {
    if (own || !fields.reads("rope_scaling_layers") || !all["rope_theta"]) return own;
    merged = {{"rope_theta", all["rope_theta"].number()}};
    return {merged, all.name(), &readings};
  }
  if (!own) return all;
  merged = own.object();
  if (all["type"]) merged.erase("rope_type");
  merged.update(all.object());
  return {merged, all.name(), &readings};
}

}  // namespace ropejit::models
