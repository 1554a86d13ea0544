#include "models/rope.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include "base/axes.hpp"
#include "base/fail.hpp"
#include "base/names.hpp"
#include "models/norm.hpp"
#include "models/option.hpp"
#include "models/scaling.hpp"
#include "models/validate.hpp"

// Each list of names below holds the spellings of one quantity, the most specific first. The
// family's row decides which of them count.

namespace ropejit::models {
namespace {

[[noreturn]] void refuse_missing(const char* field) {
  refuse("{} is not given; pass {}", field, option(field));
}

template <class Enum, std::size_t Count>
Enum named(const std::array<std::string_view, Count>& names, const Field& trait) {
  return trait ? find_named<Enum>(names, trait.text_or("")).value() : Enum{};
}

void read_heads(RopeDescription& rope, const Fields& fields) {
  const Field heads = fields.find({"index_n_heads", "num_attention_heads", "num_heads", "n_head"});
  const Field kv_heads = fields.find_derivable(
      {"@kv_heads", "num_global_key_value_heads", "num_key_value_heads", "num_kv_heads"});
  rope.heads = heads ? heads.integer() : 0;
  rope.kv_heads = kv_heads ? kv_heads.integer() * fields.times("num_key_value_heads") : rope.heads;
  if (fields["@uneven_kv_heads"]) rope.kv_heads = 0;
}

PerAxis read_axis_list(const Field& list) {
  const std::vector<Field> elements = list.elements();
  if (elements.empty() || elements.size() > kMaxAxes) {
    refuse("{} has {} axes, but must have 1 to {}", list.name(), elements.size(), kMaxAxes);
  }
  PerAxis sizes;
  for (const Field& size : elements) sizes.push_back(size.integer(0));
  return sizes;
}

std::int64_t read_head_dim(const Fields& fields, std::int64_t heads) {
  if (const Field indexer = fields["index_head_dim"]) return indexer.integer();
  if (const Field unrotated = fields["qk_nope_head_dim"]) {
    const Field rotated = fields["qk_rope_head_dim"].otherwise(fields.config()["qk_rope_head_dim"]);
    return unrotated.integer(0) + rotated.integer();
  }
  if (const Field given =
          fields.find_derivable({"global_head_dim", "head_dim", "attention_head_dim"})) {
    return given.integer();
  }
  if (const Field parts = fields["head_parts"]) {
    const PerAxis channels = read_axis_list(parts);
    return std::accumulate(channels.begin(), channels.end(), std::int64_t{0});
  }
  const Field width = fields.find({"hidden_size", "embed_dim", "n_embd", "dim"});
  if (!width || heads == 0) refuse_missing("head_dim");
  return width.integer() * fields.times("hidden_size") / heads;
}

PerAxis split_by_rule(const Field& rule, std::int64_t rotary_dim) {
  const std::vector<Field> terms = rule.elements();
  const std::int64_t later_axes = terms[0].integer() - 1;
  const std::int64_t channels = rotary_dim / terms[1].integer() * terms[2].integer();
  PerAxis split = {rotary_dim - later_axes * channels};
  for (std::int64_t axis = 0; axis < later_axes; ++axis) split.push_back(channels);
  return in_pairs(split, rotary_dim);
}

std::int64_t read_rotary_dim(const RopeDescription& rope, const Fields& fields,
                             const Field& parameters, const Field& scaling) {
  if (const Field channels = fields.find({"qk_rope_head_dim", "rotary_dim"})) {
    return channels.integer() * fields.times("rotary_dim");
  }
  if (const Field step = fields["@window_step"]) {
    return rope.head_dim - rope.head_dim % step.integer();
  }
  if (const Field rule = fields["@first_axis"]) return 2 * split_by_rule(rule, rope.head_dim)[0];
  if (rope.scaling.kind == Scaling::Kind::proportional) return rope.head_dim;
  Field field = scaling["partial_rotary_factor"].otherwise(fields["@fraction"]);
  if (fields.reads("partial_rotary_factor") || fields.reads("rotary_pct")) {
    field = field.otherwise(parameters["partial_rotary_factor"])
                .otherwise(fields.find({"rotary_pct", "partial_rotary_factor"}));
  }
  const double fraction = field.number_or(1);
  if (fraction <= 0 || fraction > 1) {
    refuse("{} is {}, but must be above 0 and at most 1; or pass {}", field.name(), fraction,
           option("rotary_dim"));
  }
  return static_cast<std::int64_t>(static_cast<double>(rope.head_dim) * fraction);
}

void read_window(RopeDescription& rope, const Fields& fields, const Field& parameters,
                 const Field& scaling, const RopeOptions& options) {
  rope.head_dim = options.head_dim ? *options.head_dim : read_head_dim(fields, rope.heads);
  validate_head_dim(rope.head_dim);
  rope.rotary_dim =
      options.rotary_dim ? *options.rotary_dim : read_rotary_dim(rope, fields, parameters, scaling);
  validate_window(rope);
  const bool last = fields["@last"].flag_or(static_cast<bool>(fields["qk_nope_head_dim"]));
  rope.rotary_offset = options.rotary_offset.value_or(last ? rope.head_dim - rope.rotary_dim : 0);
}

std::int64_t read_latent_dim(const Fields& fields) {
  const Field rank = fields["kv_lora_rank"];
  return rank && fields["qk_nope_head_dim"] && !fields["index_head_dim"] ? rank.integer(0) : 0;
}

void read_axes(RopeDescription& rope, const Fields& fields, const Field& parameters,
               const Field& scaling, const RopeOptions& options) {
  const Field channels = fields.find({"axes_dims_rope", "axes_dim_rope", "rope_axes_dim"});
  // As in the serving engines, mrope_section gives axes even to a model whose class has none.
  const bool open = !channels && !fields["@axes"] && !fields.reads("mrope_section");
  const auto parameter = [&](const char* name) {
    const Field own = open || fields.reads(name) ? parameters[name] : Field();
    return scaling[name].otherwise(own).otherwise(fields[name]);
  };
  const Field sections = parameter("mrope_section");
  Field dealt = sections ? parameter("mrope_interleaved") : Field();
  if (sections && (open || fields.reads("mrope_interleaved"))) {
    dealt = dealt.otherwise(scaling["interleaved"]).otherwise(parameters["interleaved"]);
  }
  const bool round_robin = dealt.otherwise(fields["@round_robin"]).flag_or(false);
  rope.reversed_axes = fields["@reversed_axes"].flag_or(false);
  rope.axis_order =
      options.axis_order.value_or(round_robin ? AxisOrder::round_robin : AxisOrder::sections);

  const std::int64_t pairs = rope.rotary_dim / 2;
  if (!options.split.empty()) {
    rope.split = in_pairs(options.split, rope.rotary_dim);
  } else if (sections) {
    rope.split = read_axis_list(sections);
    if (rope.axis_order == AxisOrder::round_robin) rope.split = pairs_dealt(rope.split, pairs);
  } else if (channels) {
    rope.split = in_pairs(read_axis_list(channels), rope.rotary_dim);
    if (rope.split == read_axis_list(channels)) {
      refuse("{} must be even numbers that add up to the {} rotated channels; or pass {}",
             channels.name(), rope.rotary_dim, option("split"));
    }
  } else if (const Field rule = fields["@axes"]) {
    rope.split = split_by_rule(rule, rope.rotary_dim);
  } else {
    rope.split = {pairs};
  }

  const bool restarts = rope.split.size() > 1 && !sections;
  const Ladder usual = restarts ? Ladder::per_axis : Ladder::shared;
  const Field ladder = fields["@ladder"];
  rope.ladder = options.ladder.value_or(ladder ? named<Ladder>(kLadderNames, ladder) : usual);
}

double read_theta(const Fields& fields, const Field& parameters, const Field& scaling) {
  if (const Field given = scaling["rope_theta"]) return given.number();
  const Field usual = fields.find(
      {"@theta", "rope_local_base_freq", "compress_rope_theta", "rotary_emb_base", "rope_theta"});
  const Field theta =
      fields["layer_rope_theta"].otherwise(parameters["rope_theta"]).otherwise(usual);
  if (!theta) refuse_missing("theta");
  return theta.number() * static_cast<double>(fields.times("rope_theta"));
}

// Hunyuan calls its scaling dynamic, but with an alpha it only raises theta, whatever the length.
double read_alpha(const Fields& fields, const Field& parameters) {
  const Field alpha = parameters["alpha"];
  if (!fields["@alpha"] || !alpha || alpha.recorded_in(nullptr).is(0)) return 0;
  const Field type = scaling_type(parameters);
  if (!type.recorded_in(nullptr).is("dynamic")) return 0;
  if (alpha.number() < 0) refuse("{} is {}, but must be positive", alpha.name(), alpha.number());
  type.record();
  return alpha.number();
}

// vLLM's "ntk" multiplies theta by the factor, and divides every frequency by
// factor^(2 / rotary_dim).
void apply_fixed_ntk(RopeDescription& rope, const Field& parameters) {
  if (!scaling_type(parameters).recorded_in(nullptr).is("ntk")) return;
  rope.theta *= rope.scaling.factor;
  rope.scaling.factor = std::pow(rope.scaling.factor, 2 / static_cast<double>(rope.rotary_dim));
}

PerAxis read_trained_grid(const Fields& fields) {
  if (!fields["@trained_grid"]) return {};
  const std::int64_t patch = fields["patch_size"].integer();
  return {fields["sample_height"].integer() / patch, fields["sample_width"].integer() / patch};
}

void read_pairing(RopeDescription& rope, const Fields& fields, const RopeOptions& options) {
  // MLX writes rope_traditional into the config of any type.
  const bool interleaved = fields.config()["rope_traditional"]
                               .otherwise(fields.find({"rope_interleave", "@interleaved"}))
                               .flag_or(false);
  const Pairing halves =
      fields["@by_axis"].flag_or(false) ? Pairing::half_by_axis : Pairing::half_split;
  rope.pairing = options.pairing.value_or(interleaved ? Pairing::interleaved : halves);
  const bool reorders =
      rope.pairing == Pairing::interleaved && fields["@deinterleaves"].flag_or(false);
  rope.model_pairing = reorders ? Pairing::interleaved_to_half : rope.pairing;
}

}  // namespace

RopeDescription read_rope(const Fields& fields, const Field& parameters, const Field& scaling,
                          const RopeOptions& options) {
  RopeDescription rope;
  const double alpha = read_alpha(fields, scaling.otherwise(parameters));
  if (alpha == 0) {
    rope.scaling = scaling ? read_given_scaling(scaling, fields) : read_scaling(parameters, fields);
  }
  read_heads(rope, fields);
  read_window(rope, fields, parameters, scaling, options);
  rope.latent_dim = read_latent_dim(fields);
  read_axes(rope, fields, parameters, scaling, options);
  rope.theta = options.theta ? *options.theta : read_theta(fields, parameters, scaling);
  if (alpha != 0 && !options.theta) {
    const auto channels = static_cast<double>(rope.rotary_dim);
    rope.theta *= std::pow(alpha, channels / (channels - 2));
  }
  apply_fixed_ntk(rope, scaling.otherwise(parameters));
  read_pairing(rope, fields, options);
  rope.grid = fields["@grid"].flag_or(false);
  rope.moves_grid = fields["@moves_grid"].flag_or(false);
  rope.trained_grid = read_trained_grid(fields);
  read_norm(rope, fields);
  validate(rope);
  return rope;
}

}  // namespace ropejit::models
