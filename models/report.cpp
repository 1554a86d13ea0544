#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/dtype.hpp"
#include "generator/words.hpp"
#include "models/rope.hpp"
#include "models/scaling.hpp"
#include "ropejit/model.hpp"

namespace ropejit::models {
namespace {

using Report = nlohmann::ordered_json;

// Every parameter, under the name that configs use, so that `RopeOptions::scaling` accepts it.
Report scaling_report(const Scaling& scaling) {
  using Kind = Scaling::Kind;
  Report report = {{"rope_type", name_of(scaling.kind)}};
  if (scaling.kind != Kind::none && scaling.kind != Kind::longrope) {
    report["factor"] = scaling.factor;
  }
  if (scaling.original_length > 0) {
    report["original_max_position_embeddings"] = scaling.original_length;
  }
  if (scaling.kind == Kind::yarn) {
    report.update({{"beta_fast", scaling.beta_fast},
                   {"beta_slow", scaling.beta_slow},
                   {"truncate", scaling.truncate},
                   {"attention_factor", scaling.scale}});
  } else if (scaling.kind == Kind::llama3) {
    report.update({{"low_freq_factor", scaling.low_freq_factor},
                   {"high_freq_factor", scaling.high_freq_factor}});
  } else if (scaling.kind == Kind::longrope) {
    report.update({{"short_factor", scaling.short_factor},
                   {"long_factor", scaling.long_factor},
                   {"short_mscale", scaling.scale},
                   {"long_mscale", scaling.long_scale}});
  } else if (scaling.kind == Kind::proportional) {
    report["partial_rotary_factor"] = scaling.turning_fraction;
  }
  return report;
}

Report norm_report(const ModelNorm& own) {
  if (own.norm.scope == NormScope::none) return nullptr;
  return {{"scope", kNormNames.at(static_cast<std::size_t>(own.norm.scope))},
          {"epsilon", own.norm.epsilon},
          {"weight_offset", own.norm.weight_offset},
          {"kind", kNormKindNames.at(static_cast<std::size_t>(own.norm.kind))},
          {"after", own.norm.after_rotation},
          {"weight", own.weight},
          {"bias", own.bias},
          {"head_weights", own.head_weights}};
}

Report dtype_report(std::optional<DType> dtype) {
  return dtype ? Report(name_of(*dtype)) : Report();
}

Report count_report(std::int64_t count) { return count > 0 ? Report(count) : Report(); }

Report rope_report(const RopeDescription& rope) {
  Report report = {
      {"name", rope.name},
      {"model_type", rope.model_type},
      {"head_dim", rope.head_dim},
      {"rotary_dim", rope.rotary_dim},
      {"rotary_offset", rope.rotary_offset},
      {"interleaved", reads_interleaved(rope.pairing)},
      {"pairing", kPairingNames.at(static_cast<std::size_t>(rope.pairing))},
      {"model_pairing", kPairingNames.at(static_cast<std::size_t>(rope.model_pairing))},
      {"split", std::vector<std::int64_t>(rope.split.begin(), rope.split.end())},
      {"axis_order", rope.axis_order == AxisOrder::sections ? "sections" : "round_robin"},
      {"ladder", kLadderNames.at(static_cast<std::size_t>(rope.ladder))},
      {"theta", rope.theta},
      {"scaling", name_of(rope.scaling.kind)},
      {"scaling_parameters", scaling_report(rope.scaling)},
      {"scale", rope.scaling.scale},
      {"positions", rope.grid ? "grid" : "ids"},
      {"heads", count_report(rope.heads)},
      {"kv_heads", count_report(rope.kv_heads)},
      {"dtype", dtype_report(rope.dtype)},
      {"qk_norm", norm_report(rope.qk_norm)},
      {"checked_against", rope.checked_against.empty() ? Report() : Report(rope.checked_against)}};
  if (rope.reversed_axes) report["reversed_axes"] = true;
  if (rope.moves_grid) report["moves_grid"] = true;
  if (rope.latent_dim != 0) report["latent_dim"] = rope.latent_dim;
  if (!rope.trained_grid.empty()) {
    report["trained_grid"] =
        std::vector<std::int64_t>(rope.trained_grid.begin(), rope.trained_grid.end());
  }
  return report;
}

}  // namespace
}  // namespace ropejit::models

std::string ropejit::json_text(const ModelDescription& model) {
  using models::Report;
  Report report = {{"ropes", Report::array()}, {"unsupported", Report::array()}};
  for (const RopeDescription& rope : model.ropes) {
    report["ropes"].push_back(models::rope_report(rope));
  }
  for (const UnsupportedRope& rope : model.unsupported) {
    report["unsupported"].push_back({{"name", rope.name}, {"reason", rope.reason}});
  }
  return report.dump(2, ' ', false, Report::error_handler_t::replace);
}
