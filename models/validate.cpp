#include "models/validate.hpp"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <string_view>
#include <vector>

#include <fmt/ranges.h>

#include "base/fail.hpp"
#include "models/option.hpp"
#include "models/scaling.hpp"

namespace ropejit::models {
namespace {

// Wide enough for any model, and narrow enough that no formula overflows.
constexpr double kLeastFactor = 1e-6;
constexpr double kGreatestFactor = 1e12;
constexpr double kGreatestTheta = 1e30;

void require_within(std::string_view name, double value, double least, double greatest,
                    std::string_view field) {
  if (value >= least && value <= greatest) return;
  refuse("{} is {}, but must be from {} to {}; set it with {}", name, value, least, greatest,
         option(field));
}

void require_factor(std::string_view name, double value) {
  require_within(name, value, kLeastFactor, kGreatestFactor, "scaling");
}

void validate_split(const RopeDescription& rope) {
  const PerAxis& split = rope.split;
  const std::int64_t pairs = rope.rotary_dim / 2;
  const bool bounded = std::all_of(split.begin(), split.end(),
                                   [&](std::int64_t size) { return size >= 0 && size <= pairs; });
  if (!bounded || std::accumulate(split.begin(), split.end(), std::int64_t{0}) != pairs) {
    refuse("split is [{}], but must add up to the {} rotated pairs; set it with {}",
           fmt::join(split, ", "), pairs, option("split"));
  }
  if (rope.pairing == Pairing::half_by_axis &&
      (split.size() < 2 || rope.axis_order != AxisOrder::sections)) {
    refuse("the pairing half_by_axis needs several axes, and no round robin; pass {} or another {}",
           option("split"), option("pairing"));
  }
  if (rope.axis_order != AxisOrder::round_robin) return;
  for (std::size_t axis = 1; axis < split.size(); ++axis) {
    const std::int64_t last_pair = (split[axis] - 1) * static_cast<std::int64_t>(split.size()) +
                                   static_cast<std::int64_t>(axis);
    if (last_pair >= pairs) {
      refuse("split is [{}], but a round robin over {} pairs gives axis {} fewer; set it with {}",
             fmt::join(split, ", "), pairs, axis, option("split"));
    }
  }
}

void validate_pair_factors(std::string_view name, const std::vector<double>& factors,
                           std::int64_t pairs) {
  if (std::ssize(factors) != pairs) {
    refuse("{} has {} numbers, but needs one for each of the {} rotated pairs; set it with {}",
           name, factors.size(), pairs, option("scaling"));
  }
  for (const double factor : factors) require_factor(name, factor);
}

void validate_scaling(const RopeDescription& rope) {
  using Kind = Scaling::Kind;
  const Scaling& scaling = rope.scaling;
  require_factor("factor", scaling.factor);
  require_factor("attention_factor", scaling.scale);
  if (scaling.kind == Kind::none || scaling.kind == Kind::linear) return;
  if (rope.ladder != Ladder::shared) {
    refuse("{} scaling is defined for a shared ladder only; pass {} or {}", name_of(scaling.kind),
           option("ladder"), option("scaling"));
  }
  if (scaling.kind == Kind::proportional) {
    require_within("partial_rotary_factor", scaling.turning_fraction, 0, 1, "scaling");
    return;
  }
  require_within("the trained length", static_cast<double>(scaling.original_length), 1, 0x1p40,
                 "scaling");
  if (scaling.kind == Kind::yarn) {
    require_factor("beta_fast", scaling.beta_fast);
    require_factor("beta_slow", scaling.beta_slow);
    if (rope.theta == 1) refuse("theta is 1, but yarn needs more; set it with {}", option("theta"));
  } else if (scaling.kind == Kind::llama3) {
    require_factor("low_freq_factor", scaling.low_freq_factor);
    require_within("high_freq_factor", scaling.high_freq_factor, scaling.low_freq_factor,
                   kGreatestFactor, "scaling");
  } else if (scaling.kind == Kind::longrope) {
    validate_pair_factors("short_factor", scaling.short_factor, rope.rotary_dim / 2);
    validate_pair_factors("long_factor", scaling.long_factor, rope.rotary_dim / 2);
    require_factor("long_mscale", scaling.long_scale);
  }
}

}  // namespace

void validate_head_dim(std::int64_t head_dim) {
  if (head_dim < 2 || head_dim > kMaxHeadDim) {
    refuse("head_dim is {}, but must be from 2 to {}; set it with {}", head_dim, kMaxHeadDim,
           option("head_dim"));
  }
}

void validate_window(const RopeDescription& rope) {
  if (rope.rotary_dim < 2 || rope.rotary_dim % 2 != 0 || rope.rotary_dim > rope.head_dim) {
    refuse("rotary_dim is {}, but must be even and from 2 to head_dim {}; set it with {}",
           rope.rotary_dim, rope.head_dim, option("rotary_dim"));
  }
  if (rope.rotary_offset < 0 || rope.rotary_offset > rope.head_dim - rope.rotary_dim) {
    refuse("rotary_offset is {}, but must be from 0 to {} for {} of {} channels; set it with {}",
           rope.rotary_offset, rope.head_dim - rope.rotary_dim, rope.rotary_dim, rope.head_dim,
           option("rotary_offset"));
  }
}

void validate(const RopeDescription& rope) {
  validate_head_dim(rope.head_dim);
  validate_window(rope);
  validate_split(rope);
  require_within("theta", rope.theta, 1, kGreatestTheta, "theta");
  validate_scaling(rope);
}

}  // namespace ropejit::models
