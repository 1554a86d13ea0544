#include "models/unread.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include <fmt/ranges.h>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "models/agreement.hpp"
#include "models/keys.hpp"
#include "models/option.hpp"
#include "models/rope.hpp"
#include "models/scaling.hpp"

namespace ropejit::models {
namespace {

// Paths are cut to this length, since each is copied for every key below it.
constexpr std::size_t kLongestPath = 256;

std::string leaf_of(const std::string& path) { return path.substr(path.rfind('.') + 1); }

// What a description has for a topic, and the option that sets it.
struct Setting {
  std::string state;
  std::string option;
  bool given = false;
};

// `scaling` is the object of `RopeOptions::scaling`, which may hold more than a scaling.
Setting setting_of(Topic topic, const RopeDescription& rope, const RopeOptions& options,
                   const Field& scaling) {
  const auto number = [](const char* name, auto value, bool given) {
    return Setting{fmt::format("{} is {}", name, value), option(name), given};
  };
  switch (topic) {
    case Topic::presence:
      return {"the model may have no RoPE", kPairingOption, options.pairing.has_value()};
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
      return {fmt::format("interleaved is {}", reads_interleaved(rope.pairing)), kPairingOption,
              options.pairing.has_value()};
    case Topic::scaling:
      break;
  }
  return {fmt::format("scaling is {}", name_of(rope.scaling.kind)), option("scaling"),
          !options.scaling.empty()};
}

// Walks a config, and throws at the first key that was not read and would change the rotation.
class Search {
 public:
  Search(const DescribedTower& tower, Field scaling) : tower_(tower), scaling_(std::move(scaling)) {
    for (const auto& [path, value] : tower.readings) covered_[leaf_of(path)].insert(value);
  }

  enum class Place : std::uint8_t { config, parameters, option };

  void visit(const Json& object, const std::string& path, Place place) {
    for (const auto& [key, value] : object.items()) {
      if (value.is_null() || (value.is_structured() && value.empty())) continue;
      const std::string name = path.empty() ? key : fmt::format("{}.{}", path, key);
      const std::optional<Place> inner = place_within(key, value, name, place);
      if (!inner) {
        judge(name, lowercase(key), value, place);
      } else if (*inner == Place::config || !is_covered(key, value)) {
        visit(value, name.substr(0, kLongestPath), *inner);
      }
    }
  }

 private:
  [[nodiscard]] bool is_covered(const std::string& key, const Json& value) const {
    const auto found = covered_.find(key);
    return found != covered_.end() && found->second.contains(value);
  }

  // Whether the tower's fields, or some field that was read, stand within this object.
  [[nodiscard]] bool is_entered(const std::string& path) const {
    const std::string within = path + ".";
    const auto next = tower_.readings.lower_bound({within, nullptr});
    return (tower_.path + ".").starts_with(within) ||
           (next != tower_.readings.end() && next->first.starts_with(within));
  }

  // The kind of place that the members of `value` stand in, or nothing if `value` is judged whole.
  [[nodiscard]] std::optional<Place> place_within(std::string_view key, const Json& value,
                                                  const std::string& path, Place place) const {
    if (!value.is_object() || value.contains("__float__")) return std::nullopt;
    if (place != Place::config) return place;
    if (is_any(key, {"rope_scaling", "rope_parameters"})) return Place::parameters;
    const bool other_part = tower_.known_family && !tower_.path.empty() && !is_entered(path);
    if ((key == "text_config" && !other_part) || has_any(path, {"per_layer_config"})) return place;
    if (tower_.known_family && is_entered(path)) {
      return is_about_rope(key) ? Place::parameters : place;
    }
    if (is_entered(path)) return place;
    const Field inner(value, "");
    const bool own_part = inner.mentions("model_type") || holds_heads(inner) ||
                          is_of_another_tower(key, tower_.ropes.front().name);
    if (own_part || is_about_rope(key) || has_any(key, {"quantization", "label2id"})) {
      return std::nullopt;
    }
    const bool settings = is_any(key, {"attn_config", "attention_config", "model_config"});
    return !tower_.known_family || settings ? std::optional(place) : std::nullopt;
  }

  [[nodiscard]] bool matters(std::string_view key, const Json& value, Place place) const {
    if (is_beside_the_rotation(key)) return false;
    if (place != Place::config) return true;
    if (is_of_another_tower(key, tower_.ropes.front().name)) return false;
    const Topic topic = topic_of(key, value);
    // BERT's descendants carry a position_embedding_type, whether or not their class has a choice.
    if (topic == Topic::presence) return !value.is_string() || !tower_.known_family;
    if (topic == Topic::head_dim) return !tower_.known_family;
    const bool switched_off =
        value == false && topic != Topic::pairing && topic != Topic::round_robin;
    return is_about_rope(key) && !switched_off;
  }

  void judge(const std::string& path, std::string key, const Json& value, Place place) {
    if (!matters(key, value, place) || is_covered(leaf_of(path), value)) return;
    const RopeDescription& rope = rope_for(path);
    if (key == "interleaved" && rope.split.size() > 1) key = "mrope_interleaved";
    const auto agreeing = [&](const RopeDescription& each) { return agrees(key, value, each); };
    const auto left_over = [&](const RopeDescription& each) { return is_left_over(key, each); };
    if (std::ranges::any_of(tower_.ropes, agreeing) ||
        (place != Place::config && std::ranges::all_of(tower_.ropes, left_over) &&
         is_named(path))) {
      covered_[leaf_of(path)].insert(value);
      return;
    }
    const Topic topic = topic_of(key, value);
    const Setting setting =
        setting_of(topic, rope, tower_.options, place == Place::option ? Field() : scaling_);
    // The user's option replaces what the config says.
    if (setting.given && (place != Place::option || topic != Topic::scaling)) return;
    fail(ErrorCode::unsupported, "{} is {}, but was not read: {}", shown(path), shown(value),
         consequence(key, value, place, rope, setting));
  }

  // Whether the scaling that was read is named beside this key.
  [[nodiscard]] bool is_named(const std::string& path) const {
    const std::string holder = path.substr(0, path.rfind('.') + 1);
    return std::ranges::any_of(tower_.readings, [&](const auto& reading) {
      return reading.first == holder + "rope_type" || reading.first == holder + "type";
    });
  }

  // The RoPE of the layer type that `path` names, else the tower's first.
  [[nodiscard]] const RopeDescription& rope_for(const std::string& path) const {
    const auto named = std::ranges::find_if(tower_.ropes, [&](const RopeDescription& rope) {
      return has_any(path, {fmt::format(".{}.", leaf_of(rope.name))});
    });
    return named == tower_.ropes.end() ? tower_.ropes.front() : *named;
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
    std::string state = tower_.ropes.size() > 1 ? fmt::format("in {}, ", rope.name) : "";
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

  // The keys that were read for the same quantity, for a message.
  [[nodiscard]] std::string rivals_of(const std::string& quantity) const {
    constexpr std::size_t kMostRivals = 3;
    std::set<std::string> rivals;
    for (const auto& [path, value] : tower_.readings) {
      const std::string leaf = leaf_of(path);
      const bool window = topic_of(leaf, value) == Topic::rotary_dim;
      if (quantity_of(leaf, value) != quantity || (window && !is_about_rope(leaf))) continue;
      if (rivals.size() < kMostRivals) rivals.insert(shown(path));
    }
    return fmt::format("{}", fmt::join(rivals, " and "));
  }

  const DescribedTower& tower_;
  Field scaling_;
  // The values that the descriptions account for. They are listed by key and not by path, since a
  // second copy of what was read says nothing new.
  std::map<std::string, std::set<Json>> covered_;
};

}  // namespace

void refuse_unread_keys(const Field& config, const Field& scaling, const DescribedTower& tower) {
  Search search(tower, scaling);
  if (scaling) search.visit(scaling.object(), scaling.name(), Search::Place::option);
  if (config) search.visit(config.object(), config.name(), Search::Place::config);
}

}  // namespace ropejit::models
