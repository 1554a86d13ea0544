#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "tests/models/support.hpp"

namespace ropejit::test {
namespace {

// Four pairs, whose unscaled frequencies are 1, 0.1, 0.01 and 0.001.
RopeDescription decimal(const std::string& scaling) {
  return describe_rope({.head_dim = 8, .theta = 1e4, .scaling = scaling});
}

void expect_frequencies(const RopeDescription& rope, const std::vector<double>& expected,
                        std::int64_t length = 0) {
  const std::vector<double> actual = pair_frequencies(rope, length).radians_per_position;
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t pair = 0; pair < actual.size(); ++pair) {
    EXPECT_NEAR(actual[pair], expected[pair], 1e-14 * expected[pair]) << "pair " << pair;
  }
}

constexpr const char* kLinear = R"({"type": "linear", "factor": 4})";
constexpr const char* kDynamic =
    R"({"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 8})";
constexpr const char* kYarn =
    R"({"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 1000})";
constexpr const char* kLlama3 = R"({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
    "high_freq_factor": 4, "original_max_position_embeddings": 1000})";
constexpr const char* kLongrope = R"({"rope_type": "longrope", "factor": 4,
    "short_factor": [1, 1, 1, 2], "long_factor": [1, 2, 4, 8],
    "original_max_position_embeddings": 16})";
constexpr const char* kProportional =
    R"({"rope_type": "proportional", "partial_rotary_factor": 0.5})";

TEST(Frequencies, LaddersAreSharedRestartedOrDealt) {
  RopeOptions options = {.head_dim = 8, .theta = 1e4, .split = {2, 2}};
  expect_frequencies(describe_rope(options), {1, 0.01, 1, 0.01});
  options.ladder = Ladder::shared;
  expect_frequencies(describe_rope(options), {1, 0.1, 0.01, 0.001});
  options.ladder = Ladder::dealt;
  expect_frequencies(describe_rope(options), {1, 0.01, 0.1, 0.001});
  options.ladder = Ladder::per_axis;
  options.axis_order = AxisOrder::round_robin;
  expect_frequencies(describe_rope(options), {1, 1, 0.01, 0.01});
}

TEST(Frequencies, LinearDividesAll) {
  expect_frequencies(decimal(kLinear), {0.25, 0.025, 0.0025, 0.00025});
}

TEST(Frequencies, DynamicRaisesThetaAndShrinksAgain) {
  const RopeDescription rope = decimal(kDynamic);
  const std::vector<double> before = pair_frequencies(rope, 4).radians_per_position;
  const double theta = 1e4 * std::pow(2.0 * 32 / 8 - 1, 8.0 / 6);
  expect_frequencies(
      rope, {1, std::pow(theta, -0.25), std::pow(theta, -0.5), std::pow(theta, -0.75)}, 32);
  expect_frequencies(rope, {1, 0.1, 0.01, 0.001}, 8);
  EXPECT_EQ(pair_frequencies(rope, 4).radians_per_position, before);
}

// Pair 0.70 turns 32 times in 1000 positions and pair 2.20 once, so the ramp runs from 0 to 3.
TEST(Frequencies, YarnRampsBetweenItsBetas) {
  expect_frequencies(decimal(kYarn),
                     {1, 0.1 * (2 + 1.0 / 16) / 3, 0.01 * (1 + 2.0 / 16) / 3, 0.001 / 16});
}

TEST(Frequencies, YarnScaleFollowsMscaleFields) {
  const auto scale = [](const std::string& fields) {
    std::string scaling = kYarn;
    return pair_frequencies(decimal(scaling.insert(1, fields))).scale;
  };
  EXPECT_NEAR(scale(""), 1.277259, 1e-6);
  // Alone, it counts in DeepSeek's code and not in transformers.
  EXPECT_THROW(scale(R"("mscale": 2,)"), Error);
  EXPECT_EQ(scale(R"("mscale": 1, "mscale_all_dim": 1,)"), 1);
  EXPECT_EQ(scale(R"("attention_factor": 0.5,)"), 0.5);
}

TEST(Frequencies, Llama3BlendsTheMiddleBand) {
  const double kept = (10 / (2 * std::numbers::pi) - 1) / 3;
  expect_frequencies(decimal(kLlama3), {1, 0.1, 0.01 * (kept + (1 - kept) / 8), 0.001 / 8});
}

TEST(Frequencies, LongropeSwitchesPastTheTrainedLength) {
  expect_frequencies(decimal(kLongrope), {1, 0.1, 0.01, 0.0005}, 16);
  expect_frequencies(decimal(kLongrope), {1, 0.05, 0.0025, 0.000125}, 17);
  EXPECT_DOUBLE_EQ(pair_frequencies(decimal(kLongrope), 17).scale, std::sqrt(1.5));
}

TEST(Frequencies, ProportionalStopsTheSlowPairs) {
  expect_frequencies(decimal(kProportional), {1, 0.1, 0, 0});
}

TEST(Frequencies, ReportedScalingCanBePassedBack) {
  for (const char* scaling :
       {"none", kLinear, kDynamic, kYarn, kLlama3, kLongrope, kProportional}) {
    const auto report = nlohmann::json::parse(json_text({.ropes = {decimal(scaling)}}));
    const PairFrequencies first = pair_frequencies(decimal(scaling), 99);
    const PairFrequencies second =
        pair_frequencies(decimal(report["ropes"][0]["scaling_parameters"].dump()), 99);
    EXPECT_EQ(second.radians_per_position, first.radians_per_position) << scaling;
    EXPECT_EQ(second.scale, first.scale) << scaling;
  }
}

TEST(Frequencies, DescriptionChangedByHandIsValidated) {
  RopeDescription rope = decimal(kLongrope);
  rope.scaling.long_factor.pop_back();
  EXPECT_TRUE(fails_with([&] { return pair_frequencies(rope); }, {"long_factor has 3 numbers"},
                         ErrorCode::invalid_argument));
}

}  // namespace
}  // namespace ropejit::test
