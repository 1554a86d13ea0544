#include "models/unread.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include <fmt/ranges.h>

#include "base/axes.hpp"
#include "base/fail.hpp"
#include "base/text.hpp"
#include "models/option.hpp"
#include "models/rope.hpp"
#include "models/scaling.hpp"

// A key that nobody read is known by its name alone. That decides what it is about, and so which
// part of the description may agree with it and which option can take its place.

namespace ropejit::models {
namespace {

// A path is copied for each key below it.
constexpr std::size_t kLongestPath = 256;

enum class Topic : std::uint8_t {
  presence,  // Whether there is a RoPE at all.
  head_dim,
  rotary_dim,
  theta,
  split,
  round_robin,
  pairing,
  scaling,
};

using Words = std::initializer_list<std::string_view>;

bool has_any(std::string_view key, Words parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return key.find(part) != std::string_view::npos; });
}

bool is_any(std::string_view key, Words names) {
  return std::ranges::find(names, key) != names.end();
}

std::string leaf_of(const std::string& path) { return path.substr(path.rfind('.') + 1); }

// Whether one of the words between the key's underscores is among `words`.
bool has_word(std::string_view key, Words words) {
  const std::string padded = fmt::format("_{}_", key);
  return std::ranges::any_of(
      words, [&](std::string_view word) { return has_any(padded, {fmt::format("_{}_", word)}); });
}

// These size a table, choose its implementation, or say what stays with the model: positions,
// layers without RoPE, and a scale of q.
bool is_beside_the_rotation(std::string_view key) {
  const bool table_size = has_word(key, {"max"}) && !has_word(key, {"original", "trained"}) &&
                          has_word(key, {"len", "length", "pos", "size", "seqlen"});
  return table_size ||
         has_word(key, {"fuse", "fused", "fusion", "kernel", "impl", "implementation", "backend",
                        "flash", "triton", "liger", "precision", "fp32", "dtype", "cache", "cached",
                        "no_rope", "nope_layer", "ignore_keys"}) ||
         is_any(key, {"axes_lens", "use_rope_layers", "llama_4_scaling_beta", "finetuned"});
}

// Such as vision_rope_theta beside a language model's fields.
bool is_of_another_tower(std::string_view key, const RopeDescription& rope) {
  const std::string_view owner = key.substr(0, key.find('_'));
  return !rope.name.starts_with(owner) &&
         is_any(owner, {"vision", "visual", "vit", "mm", "audio", "speech", "depformer"});
}

bool is_about_rope(std::string_view key) {
  return (has_any(key, {"rope"}) && !has_any(key, {"proper", "europe"})) ||
         has_any(key, {"rotary", "yarn", "theta", "axes", "ntk", "neox"});
}

bool is_head_size(std::string_view key) {
  return is_any(key, {"kv_channels", "d_head", "dim_head", "head_size", "attention_head_size",
                      "head_dim", "attention_head_dim", "swa_head_dim", "global_head_dim"});
}

Topic topic_of(std::string_view key, const Json& value) {
  if (key.starts_with("use_ro") ||
      is_any(key, {"rotary", "use_mem_rope", "alibi", "use_alibi", "position_embedding_type",
                   "position_embeddings_type"})) {
    return Topic::presence;
  }
  if (is_head_size(key)) return Topic::head_dim;
  if (has_any(key, {"theta", "base", "alpha", "rope_ratio"})) return Topic::theta;
  if (key == "mrope_interleaved") return Topic::round_robin;
  if (has_any(key, {"interleav", "neox", "traditional"})) return Topic::pairing;
  if (has_any(key, {"mrope", "axes", "section"}) || (has_any(key, {"_dim"}) && value.is_array())) {
    return Topic::split;
  }
  if (has_any(key, {"partial", "pct", "percent", "fraction", "_dim"})) return Topic::rotary_dim;
  return Topic::scaling;
}

// The same word for keys of which one overrides the other.
std::string quantity_of(const std::string& key, const Json& value) {
  if (const Topic topic = topic_of(key, value); topic != Topic::scaling) {
    return std::to_string(static_cast<int>(topic));
  }
  if (has_any(key, {"mscale"})) return "attention_factor";
  if (key == "original_max_position_embeddings") return "max_position_embeddings";
  return key == "type" ? "rope_type" : key;
}

std::string_view scaling_name(const RopeDescription& rope) {
  return kScalingNames.at(static_cast<std::size_t>(rope.scaling.kind));
}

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
    return usual_scaling_name(name) == scaling_name(rope) ||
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

// A parameter of another scaling than the one that is named, which every reader leaves alone. Files
// keep those when someone changes their rope_type.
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

// What a description has for a topic, and the option that sets it.
struct Setting {
  std::string state;
  std::string option;
  bool given = false;
};

// `scaling` is the object of `RopeOptions::scaling`, which may hold more than a scaling.
Setting setting_of(Topic topic, const RopeDescription& rope, const RopeOptions& options,
                   const Field& scaling) {
  const char* const pairing = "--pairing (Python: interleaved=)";
  const auto number = [](const char* name, auto value, bool given) {
    return Setting{fmt::format("{} is {}", name, value), option(name), given};
  };
  switch (topic) {
    case Topic::presence:
      return {"the model may have no RoPE", pairing, options.pairing.has_value()};
    case Topic::head_dim:
      return number("head_dim", rope.head_dim, options.head_dim.has_value());
    case Topic::rotary_dim:
      return number("rotary_dim", rope.rotary_dim,
                    options.rotary_dim || scaling["partial_rotary_factor"]);
    case Topic::theta:
      return number("theta", rope.theta, options.theta || scaling["rope_theta"]);
    case Topic::split:
      return {fmt::format("split is [{}], with a {} ladder", fmt::join(rope.split, ", "),
                          kLadderNames.at(static_cast<std::size_t>(rope.ladder))),
              option("split") + " and " + option("ladder"),
              !options.split.empty() || scaling["mrope_section"]};
    case Topic::round_robin:
      return number("round_robin", rope.axis_order == AxisOrder::round_robin,
                    options.axis_order.has_value());
    case Topic::pairing:
      return {fmt::format("interleaved is {}", reads_interleaved(rope.pairing)), pairing,
              options.pairing.has_value()};
    case Topic::scaling:
      break;
  }
  return {fmt::format("scaling is {}", scaling_name(rope)), option("scaling"),
          !options.scaling.empty()};
}

class Search {
 public:
  Search(const Outcome& outcome, Field scaling) : outcome_(outcome), scaling_(std::move(scaling)) {
    for (const auto& [path, value] : outcome.readings) settled_[leaf_of(path)].insert(value);
  }

  enum class Place : std::uint8_t { config, parameters, option };

  void visit(const Json& object, const std::string& path, Place place) {
    for (const auto& [key, value] : object.items()) {
      if (value.is_null() || (value.is_structured() && value.empty())) continue;
      const std::string name = path.empty() ? key : fmt::format("{}.{}", path, key);
      const std::optional<Place> inner = place_within(key, value, name, place);
      if (!inner) {
        judge(name, lowercase(key), value, place);
      } else if (*inner == Place::config || !is_settled(key, value)) {
        visit(value, name.substr(0, kLongestPath), *inner);
      }
    }
  }

 private:
  [[nodiscard]] bool is_settled(const std::string& key, const Json& value) const {
    const auto found = settled_.find(key);
    return found != settled_.end() && found->second.contains(value);
  }

  // Whether the tower's fields, or some field that was read, stand within this object.
  [[nodiscard]] bool is_entered(const std::string& path) const {
    const std::string within = path + ".";
    const auto next = outcome_.readings.lower_bound({within, nullptr});
    return (outcome_.path + ".").starts_with(within) ||
           (next != outcome_.readings.end() && next->first.starts_with(within));
  }

  // Nothing for a value that is judged as a whole.
  [[nodiscard]] std::optional<Place> place_within(std::string_view key, const Json& value,
                                                  const std::string& path, Place place) const {
    if (!value.is_object() || value.contains("__float__")) return std::nullopt;
    if (place != Place::config) return place;
    if (is_any(key, {"rope_scaling", "rope_parameters"})) return Place::parameters;
    const bool other_part = outcome_.known_family && !outcome_.path.empty() && !is_entered(path);
    if ((key == "text_config" && !other_part) || has_any(path, {"per_layer_config"})) return place;
    if (outcome_.known_family && is_entered(path)) {
      return is_about_rope(key) ? Place::parameters : place;
    }
    const Field inner(value, "");
    if (is_entered(path)) return place;
    const bool own_part = inner.mentions("model_type") || holds_heads(inner) ||
                          is_of_another_tower(key, outcome_.ropes.front());
    if (own_part || is_about_rope(key) || has_any(key, {"quantization", "label2id"})) {
      return std::nullopt;
    }
    const bool settings = is_any(key, {"attn_config", "attention_config", "model_config"});
    return !outcome_.known_family || settings ? std::optional(place) : std::nullopt;
  }

  [[nodiscard]] bool matters(std::string_view key, const Json& value, Place place) const {
    if (is_beside_the_rotation(key)) return false;
    if (place != Place::config) return true;
    if (is_of_another_tower(key, outcome_.ropes.front())) return false;
    const Topic topic = topic_of(key, value);
    // BERT's descendants carry a position_embedding_type, whether or not their class has a choice.
    if (topic == Topic::presence) return !value.is_string() || !outcome_.known_family;
    if (topic == Topic::head_dim) return !outcome_.known_family;
    const bool switched_off =
        value == false && topic != Topic::pairing && topic != Topic::round_robin;
    return is_about_rope(key) && !switched_off;
  }

  void judge(const std::string& path, std::string key, const Json& value, Place place) {
    if (!matters(key, value, place) || is_settled(leaf_of(path), value)) return;
    const RopeDescription& rope = rope_for(path);
    if (key == "interleaved" && rope.split.size() > 1) key = "mrope_interleaved";
    const auto agreeing = [&](const RopeDescription& each) { return agrees(key, value, each); };
    const auto left_over = [&](const RopeDescription& each) { return is_left_over(key, each); };
    if (std::ranges::any_of(outcome_.ropes, agreeing) ||
        (place != Place::config && std::ranges::all_of(outcome_.ropes, left_over) &&
         is_named(path))) {
      settled_[leaf_of(path)].insert(value);
      return;
    }
    const Topic topic = topic_of(key, value);
    const Setting setting =
        setting_of(topic, rope, outcome_.options, place == Place::option ? Field() : scaling_);
    // An option is there to replace what the config says.
    if (setting.given && (place != Place::option || topic != Topic::scaling)) return;
    fail(ErrorCode::unsupported, "{} is {}, but was not read: {}", shown(path), shown(value),
         consequence(key, value, place, rope, setting));
  }

  // Whether the scaling that was read is named beside this key.
  [[nodiscard]] bool is_named(const std::string& path) const {
    const std::string holder = path.substr(0, path.rfind('.') + 1);
    return std::ranges::any_of(outcome_.readings, [&](const auto& reading) {
      return reading.first == holder + "rope_type" || reading.first == holder + "type";
    });
  }

  // The RoPE of the layer type that `path` names, else the tower's first.
  [[nodiscard]] const RopeDescription& rope_for(const std::string& path) const {
    const auto named = std::ranges::find_if(outcome_.ropes, [&](const RopeDescription& rope) {
      return has_any(path, {fmt::format(".{}.", leaf_of(rope.name))});
    });
    return named == outcome_.ropes.end() ? outcome_.ropes.front() : *named;
  }

  [[nodiscard]] std::string consequence(const std::string& key, const Json& value, Place place,
                                        const RopeDescription& rope, const Setting& setting) const {
    if (key == "attn_factor" && value.is_number()) {
      return fmt::format(
          "cos and sin are scaled by {:.4f}, as in transformers, and by {:.4f} in engines that "
          "multiply by it; choose with attention_factor in {}",
          rope.scaling.scale, rope.scaling.scale * value.get<double>(), setting.option);
    }
    const Topic topic = topic_of(key, value);
    if (topic == Topic::presence) {
      return fmt::format("{}; if it has one, pass {}", setting.state, setting.option);
    }
    std::string state = outcome_.ropes.size() > 1 ? fmt::format("in {}, ", rope.name) : "";
    state += setting.state;
    if (const std::string rivals = rivals_of(quantity_of(key, value)); !rivals.empty()) {
      state += fmt::format(", and {} counted in its place", rivals);
    } else if (topic == Topic::scaling && place != Place::config) {
      state += fmt::format(", which takes {}",
                           kScalingKeys.at(static_cast<std::size_t>(rope.scaling.kind)));
    }
    if (setting.given) return fmt::format("{}; correct the key, or leave it out", state);
    return fmt::format("{}; say what counts with {}", state, setting.option);
  }

  // The keys for this quantity that were read.
  [[nodiscard]] std::string rivals_of(const std::string& quantity) const {
    constexpr std::size_t kMostRivals = 3;
    std::set<std::string> rivals;
    for (const auto& [path, value] : outcome_.readings) {
      const std::string leaf = leaf_of(path);
      const bool window = topic_of(leaf, value) == Topic::rotary_dim;
      if (quantity_of(leaf, value) != quantity || (window && !is_about_rope(leaf))) continue;
      if (rivals.size() < kMostRivals) rivals.insert(shown(path));
    }
    return fmt::format("{}", fmt::join(rivals, " and "));
  }

  const Outcome& outcome_;
  Field scaling_;
  // By key, not by path: a copy of what was read says nothing new.
  std::map<std::string, std::set<Json>> settled_;
};

}  // namespace

void refuse_unread_keys(const Field& config, const Field& scaling, const Outcome& outcome) {
  Search search(outcome, scaling);
  if (scaling) search.visit(scaling.object(), scaling.name(), Search::Place::option);
  if (config) search.visit(config.object(), config.name(), Search::Place::config);
}

}  // namespace ropejit::models
