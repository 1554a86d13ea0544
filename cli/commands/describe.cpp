#include <fmt/format.h>

#include "base/log.hpp"
#include "cli/commands.hpp"
#include "cli/kernel_options.hpp"
#include "cli/model_options.hpp"
#include "cli/table.hpp"

namespace ropejit::cli {
namespace {

/// The scope, and whatever sets the norm apart from an RMSNorm before the rotation.
std::string norm_words(const Json& norm) {
  std::string words = norm["scope"].get<std::string>();
  if (norm["kind"] != "rms") words += "," + norm["kind"].get<std::string>();
  for (const char* trait : {"bias", "head_weights", "after"}) {
    if (norm[trait].get<bool>()) words += fmt::format(",{}", trait);
  }
  return words;
}

Json rope_rows(const ModelDescription& model) {
  Json rows = Json::parse(json_text(model))["ropes"];
  for (Json& row : rows) {
    row["theta"] = fmt::format("{}", row["theta"].get<double>());
    row["norm"] = row["qk_norm"].is_null() ? Json() : Json(norm_words(row["qk_norm"]));
    if (row.contains("reversed_axes"))
      row["axis_order"] = row["axis_order"].get<std::string>() + ",reversed";
    if (row["split"].size() == 1) row["axis_order"] = row["ladder"] = nullptr;
  }
  return rows;
}

int run_describe(const Arguments& arguments) {
  const Style style = style_of(arguments);
  if (arguments.has("list-types")) {
    const std::vector<std::string> types = known_model_types();
    fmt::print("{}\n", style == Style::json ? dump({{"model_types", types}}, 2)
                                            : fmt::format("{}", fmt::join(types, "\n")));
    return kSuccess;
  }
  if (arguments.operands().empty()) misuse("name a config.json, or the folder that holds it");
  const ModelDescription model = read_given_model(arguments.operands()[0], arguments);
  if (const PerAxis& trained = model.ropes[0].trained_grid; !trained.empty()) {
    log_line(
        "this model's pipeline scales every grid to the trained {} x {}; for any other size, pass "
        "the fractional positions that fit_grid returns",
        trained[0], trained[1]);
  }
  if (style == Style::json) {
    fmt::print("{}\n", json_text(model));
    return kSuccess;
  }
  Table table(style, {{"name", "name"},
                      {"head_dim", "head_dim", 0},
                      {"rotary_dim", "rotary_dim", 0},
                      {"rotary_offset", "offset", 0},
                      {"model_pairing", "pairing"},
                      {"split", "split"},
                      {"axis_order", "order"},
                      {"ladder", "ladder"},
                      {"theta", "theta", 0},
                      {"scaling", "scaling"},
                      {"scale", "scale", 4},
                      {"norm", "norm"},
                      {"checked_against", "checked against"}});
  table.add_all(rope_rows(model));
  return kSuccess;
}

}  // namespace

Command describe_command() {
  return {
      .name = "describe",
      .summary = "show the RoPEs of a model, from its config.json",
      .operands = "PATH",
      .most_operands = 1,
      .about =
          "Reads a config.json or a params.json, or the folder that holds it, and\n"
          "shows each RoPE, the main tower first. Options override what the config says of\n"
          "the main tower; their defaults are the config's. Splits are shown in pairs.",
      .examples =
          "rope-jit describe config.json\n"
          "rope-jit describe config.json --model-type llama --theta 5e5 --json",
      .options = {{"Options",
                   {{"list-types", nullptr, "list the model types that are known"}, kJsonOption}},
                  config_options(),
                  shape_options()},
      .run = run_describe};
}

}  // namespace ropejit::cli
