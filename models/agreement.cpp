#include "models/agreement.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <string>

#include "base/axes.hpp"
#include "base/text.hpp"
#include "models/keys.hpp"
#include "models/rope.hpp"
#include "models/scaling.hpp"

namespace ropejit::models {
namespace {

bool same_window(const Json& value, const RopeDescription& rope) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  if (rope.scaling.kind == Scaling::Kind::proportional) {
    return number == rope.scaling.turning_fraction;
  }
  // Under latent attention, some files count a fraction of the rotated channels alone.
  return value == rope.rotary_dim || (number == 1 && rope.rotary_offset > 0) ||
         std::floor(number * static_cast<double>(rope.head_dim)) ==
             static_cast<double>(rope.rotary_dim);
}

// A 0 stands for a layer without RoPE.
bool same_thetas(const Json& layers, const RopeDescription& rope) {
  const auto count = [&](double theta) { return std::count(layers.begin(), layers.end(), theta); };
  return count(rope.theta) > 0 && count(rope.theta) + count(0) == std::ssize(layers);
}

bool same_axes(std::string_view key, const Json& value, const RopeDescription& rope) {
  if (!value.is_array() || value.size() != rope.split.size()) return false;
  PerAxis sizes;
  for (const Json& size : value) sizes.push_back(size.is_number_integer() ? size.get<int>() : -1);
  return in_pairs(sizes, rope.rotary_dim) == rope.split &&
         (rope.ladder == Ladder::shared) == has_any(key, {"mrope"});
}

bool same_scaling(std::string_view key, const Json& value, const RopeDescription& rope) {
  using Kind = Scaling::Kind;
  const Scaling& scaling = rope.scaling;
  if (is_any(key, {"type", "rope_type"})) {
    if (!value.is_string()) return false;
    const auto& name = value.get_ref<const std::string&>();
    return usual_scaling_name(name) == name_of(scaling.kind) ||
           (name == "interleaved" && reads_interleaved(rope.pairing)) ||
           (scaling.kind == Kind::none && is_any(name, {"rope", "axial"})) ||
           (scaling.kind == Kind::longrope && name == "yarn");
  }
  if (has_any(key, {"max_position_embeddings"}) && value == scaling.original_length) return true;
  if (key == "max_position_embeddings") {
    return scaling.kind != Kind::dynamic && scaling.kind != Kind::longrope;
  }
  if (key == "factor") return value == scaling.factor;
  if (key == "attention_factor") return value == scaling.scale;
  if (has_any(key, {"scaling_factor", "scale_factor", "rope_factor", "rope_scale"})) {
    return value == 1 || value == scaling.factor;
  }
  return value == 1 && is_any(key, {"attn_factor", "extrapolation_factor"});
}

}  // namespace

bool is_left_over(std::string_view key, const RopeDescription& rope) {
  using Kind = Scaling::Kind;
  const Kind kind = rope.scaling.kind;
  if (is_any(key, {"beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attn_factor",
                   "extrapolation_factor"})) {
    return kind != Kind::yarn;
  }
  if (is_any(key, {"low_freq_factor", "high_freq_factor"})) return kind != Kind::llama3;
  if (is_any(key, {"short_factor", "long_factor"})) return kind != Kind::longrope;
  if (key == "factor") return kind == Kind::none || kind == Kind::longrope;
  return key == "original_max_position_embeddings" && kind != Kind::yarn && kind != Kind::llama3 &&
         kind != Kind::longrope;
}

bool agrees(std::string_view key, const Json& value, const RopeDescription& rope) {
  if (value == true && is_any(key, {"use_mrope", "use_2d_rope", "use_3d_rope", "rope_3d"})) {
    return rope.split.size() > 1;
  }
  switch (topic_of(key, value)) {
    case Topic::presence:
      if (!value.is_string()) return value == !has_any(key, {"alibi"});
      return has_any(lowercase(value.get<std::string>()), {"rope", "rotary"});
    case Topic::head_dim:
      // Under latent attention, some files mean the rotated channels alone.
      return value == rope.head_dim || (value == rope.rotary_dim && rope.rotary_offset > 0);
    case Topic::rotary_dim:
      return same_window(value, rope);
    case Topic::theta:
      if (value.is_array()) return same_thetas(value, rope);
      return value == (has_any(key, {"alpha", "ratio"}) ? 1 : rope.theta);
    case Topic::split:
      return same_axes(key, value, rope);
    case Topic::round_robin:
      return value == (rope.axis_order == AxisOrder::round_robin);
    case Topic::pairing:
      return value == (reads_interleaved(rope.pairing) != has_any(key, {"neox"}));
    case Topic::scaling:
      break;
  }
  return same_scaling(key, value, rope);
}

}  // namespace ropejit::models
