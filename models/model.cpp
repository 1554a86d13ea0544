#include "models/model.hpp"

#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/fail.hpp"
#include "base/torch_dtypes.hpp"
#include "models/cases.hpp"
#include "models/config_text.hpp"
#include "models/fields.hpp"
#include "models/layers.hpp"
#include "models/option.hpp"
#include "models/rope.hpp"
#include "models/scaling.hpp"
#include "models/towers.hpp"
#include "models/unread.hpp"

namespace ropejit::models {
namespace {

std::optional<DType> read_dtype(const Field& config) {
  const Field field = config["dtype"].otherwise(config["torch_dtype"]);
  // An object lists a dtype for each tower. The towers' own configs have those too.
  const auto dtype = torch_dtype_named(field.is_object() ? "" : field.text_or(""));
  return dtype && kInputTypes.has(*dtype) ? dtype : std::nullopt;
}

// Why a config switches its tower's RoPE off, or an empty string.
std::string absence_of_rope(const Tower& tower) {
  const Fields fields(tower.config, tower.row);
  if (fields["@null_theta"]) {
    const Field parameters = fields["rope_parameters"];
    const Field& holder = parameters.mentions("rope_theta") ? parameters : tower.config;
    if (holder.mentions("rope_theta") && !holder["rope_theta"]) {
      return fmt::format("this {} has no RoPE, since rope_theta is null", tower.type);
    }
  }
  const Json needs = tower.row.value("@needs", Json::object());
  for (const auto& [name, value] : needs.items()) {
    if (!fields[name.c_str()].is(value)) {
      return fmt::format("this {} has no RoPE, since {} is not {}", tower.type, name, shown(value));
    }
  }
  return "";
}

// Refuses a file that fits two models, unless an option tells them apart.
void require_choice(const Tower& tower, const RopeOptions& options) {
  const Field ask = Field(tower.row, "")["@ask"];
  const Field option = ask["for"];
  const bool given = (option.is("theta") && options.theta) ||
                     (option.is("pairing") && options.pairing) ||
                     (option.is("scaling") && !options.scaling.empty());
  if (ask && !given) fail(ErrorCode::unsupported, "{}", ask["because"].text_or(""));
}

RopeDescription describe_layer(const Tower& tower, const Fields& fields, const Field& scaling,
                               const RopeOptions& options, Readings& readings) {
  Json merged;
  const Field parameters = layer_parameters(fields, merged, readings);
  RopeDescription rope = read_rope(fields, parameters, scaling, options);
  rope.model_type = tower.type;
  rope.checked_against = tower.row.value("@checked", "");
  rope.dtype = read_dtype(tower.config);
  return rope;
}

// `section` is the part of the config that is searched for keys that were not read.
void add_tower(ModelDescription& model, Tower tower, const Field& section,
               const RopeOptions& options, Unread unread) {
  Readings readings;
  tower.config = tower.config.recorded_in(&readings);
  tower.row = with_cases(tower.row, tower.config);
  require_choice(tower, options);
  if (const std::string absence = absence_of_rope(tower); !absence.empty()) {
    if (model.ropes.empty()) fail(ErrorCode::unsupported, "{}", absence);
    return;
  }
  for (const std::string& key : tower.row.value("@idle", std::vector<std::string>())) {
    tower.config[key].record();
  }
  for (const Field& field : tower.idle) field.recorded_in(&readings).record();
  const Json given = parse_scaling(options.scaling);
  const Field scaling(given, "scaling", &readings);
  std::vector<RopeDescription> ropes;
  for (const Json& row : layer_rows(tower)) {
    std::string name = tower.name;
    if (row.contains("@name")) name.append(".").append(row.at("@name").get<std::string>());
    const Fields fields = layer_fields(tower.config, row);
    if (const Field reason = fields["@unsupported"]) {
      model.unsupported.push_back({name, refusal(reason.text_or(""))});
    } else {
      ropes.emplace_back(describe_layer(tower, fields, scaling, options, readings)).name = name;
    }
  }
  if (ropes.empty()) return;
  if (unread == Unread::refused) {
    refuse_unread_keys(section, scaling,
                       {ropes, readings, options, tower.known, tower.config.name()});
  }
  model.ropes.insert(model.ropes.end(), ropes.begin(), ropes.end());
}

// A failure here is only listed, so that the main tower can still be used.
void add_other_tower(ModelDescription& model, const Tower& tower, Unread unread) {
  std::string reason = tower.failure;
  try {
    if (reason.empty()) add_tower(model, tower, tower.config, {}, unread);
  } catch (const Error& error) {
    reason = fmt::format("{}. Options reach the main tower alone, so for this one set {} to {}",
                         error.what(), option("model_type"), tower.type);
  }
  if (!reason.empty()) model.unsupported.push_back({tower.name, reason});
}

}  // namespace

ModelDescription describe_model(std::string_view config, const Families& families,
                                const RopeOptions& options, Unread unread) {
  const Json json = parse_object(config, "the config");
  const Field top(json, "");
  const std::vector<Tower> towers = find_towers(top, families, options);
  ModelDescription model;
  // Where the user has picked a model's vision tower, the other towers' keys do not matter.
  const Tower& main = towers.front();
  const bool picked = main.row.value("@tower", "") == "vision" && main.config;
  add_tower(model, main, picked ? main.config : top, options, unread);
  if (model.ropes.empty()) {
    const UnsupportedRope& rope = model.unsupported.front();
    fail(ErrorCode::unsupported, "{} is not supported: {}", rope.name, rope.reason);
  }
  for (const Tower& tower : std::span(towers).subspan(1)) add_other_tower(model, tower, unread);
  for (RopeDescription& rope : model.ropes) {
    if (!rope.dtype) rope.dtype = read_dtype(top);
    if (!rope.dtype) rope.dtype = model.ropes.front().dtype;
  }
  return model;
}

}  // namespace ropejit::models

namespace ropejit {

ModelDescription parse_model(std::string_view config, const RopeOptions& options) {
  return models::describe_model(config, models::Families::built_in(), options);
}

ModelDescription read_model(const std::filesystem::path& path, const RopeOptions& options) {
  const std::filesystem::path file = models::locate_config(path);
  const std::string config = models::read_config(file);
  try {
    return parse_model(config, options);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", file.string(), error.what());
  }
}

RopeDescription describe_rope(const RopeOptions& options) {
  if (!options.model_type.empty()) return parse_model("{}", options).ropes.front();
  ModelDescription model;
  models::add_tower(model, {.name = "rope", .row = models::Families::built_in().row(".arguments")},
                    {}, options, models::Unread::refused);
  return model.ropes.front();
}

}  // namespace ropejit
