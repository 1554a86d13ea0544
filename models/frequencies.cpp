#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <vector>

#include "base/axes.hpp"
#include "models/validate.hpp"
#include "ropejit/model.hpp"

namespace ropejit {
namespace {

constexpr double kFullTurn = 2 * std::numbers::pi;

std::vector<double> unscaled_frequencies(const RopeDescription& rope) {
  const std::int64_t pairs = rope.rotary_dim / 2;
  std::array<std::size_t, kMaxAxes> seen{};
  std::vector<double> frequencies;
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    const std::size_t axis = axis_of_pair(rope.split, rope.split.size(), rope.axis_order, pair);
    const std::size_t within_axis = seen.at(axis)++;
    double exponent = static_cast<double>(pair) / static_cast<double>(pairs);
    if (rope.ladder == Ladder::per_axis) {
      exponent = static_cast<double>(within_axis) / static_cast<double>(rope.split[axis]);
    } else if (rope.ladder == Ladder::dealt) {
      exponent =
          static_cast<double>(within_axis * rope.split.size() + axis) / static_cast<double>(pairs);
    }
    frequencies.push_back(std::pow(rope.theta, -exponent));
  }
  return frequencies;
}

// NTK scaling raises theta until the slowest pair is stretched by `growth`, the fastest not at all.
double dynamic_multiplier(const Scaling& scaling, double pair, double pairs, std::int64_t length) {
  if (length <= scaling.original_length || pair == 0) return 1;
  const double excess =
      static_cast<double>(length) / static_cast<double>(scaling.original_length) - 1;
  const double growth = 1 + scaling.factor * excess;
  return std::pow(growth, -pair / (pairs - 1));
}

// How much of the stretch a pair gets: none if it turns beta_fast times or more within the trained
// length, all if beta_slow times or fewer.
double yarn_share(const RopeDescription& rope, double pair, double pairs) {
  const Scaling& scaling = rope.scaling;
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(static_cast<double>(scaling.original_length) / (times * kFullTurn)) /
           std::log(rope.theta);
  };
  double first = pair_that_turns(scaling.beta_fast);
  double last = pair_that_turns(scaling.beta_slow);
  if (scaling.truncate) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  // The published formula bounds this by channels rather than pairs, and models are trained on it.
  last = std::min(last, 2 * pairs - 1);
  return std::clamp((pair - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

// The same for Llama 3, linear in the number of turns. Llama 4 sets both bounds to 1.
double llama3_share(const Scaling& scaling, double frequency) {
  const double turns = static_cast<double>(scaling.original_length) * frequency / kFullTurn;
  if (turns >= scaling.high_freq_factor) return 0;
  if (turns <= scaling.low_freq_factor) return 1;
  return (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor);
}

double scaled_frequency(const RopeDescription& rope, double frequency, std::size_t index,
                        std::int64_t length) {
  const Scaling& scaling = rope.scaling;
  const auto pair = static_cast<double>(index);
  const double pairs = static_cast<double>(rope.rotary_dim) / 2;
  const double stretched = frequency / scaling.factor;
  switch (scaling.kind) {
    case Scaling::Kind::none:
      break;
    case Scaling::Kind::linear:
      return stretched;
    case Scaling::Kind::dynamic:
      return frequency * dynamic_multiplier(scaling, pair, pairs, length);
    case Scaling::Kind::yarn:
      return std::lerp(frequency, stretched, yarn_share(rope, pair, pairs));
    case Scaling::Kind::llama3:
      return std::lerp(frequency, stretched, llama3_share(scaling, frequency));
    case Scaling::Kind::longrope:
      return frequency /
             (length > scaling.original_length ? scaling.long_factor : scaling.short_factor)[index];
    case Scaling::Kind::proportional:
      return pair < std::floor(scaling.turning_fraction * pairs) ? stretched : 0;
  }
  return frequency;
}

}  // namespace

PairFrequencies pair_frequencies(const RopeDescription& rope, std::int64_t length) {
  models::validate(rope);
  std::vector<double> frequencies = unscaled_frequencies(rope);
  for (std::size_t pair = 0; pair < frequencies.size(); ++pair) {
    frequencies[pair] = scaled_frequency(rope, frequencies[pair], pair, length);
  }
  const Scaling& scaling = rope.scaling;
  const bool long_context =
      scaling.kind == Scaling::Kind::longrope && length > scaling.original_length;
  return {.radians_per_position = frequencies,
          .scale = long_context ? scaling.long_scale : scaling.scale};
}

}  // namespace ropejit
