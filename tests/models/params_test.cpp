#include <cmath>
#include <string>

#include "tests/models/support.hpp"

// The params.json of Meta and of ExecuTorch.

namespace ropejit::test {
namespace {

std::string params(const std::string& fields, int dim = 1024) {
  return R"({"n_heads": 16, "n_kv_heads": 4, "n_layers": 2, "norm_eps": 0.5, "dim": )" +
         std::to_string(dim) + ", " + fields + "}";
}

TEST(Params, MetasFirstFilesHaveNoTheta) {
  const RopeDescription rope = main_rope(params(R"("multiple_of": 256)"));
  EXPECT_EQ(rope.pairing, Pairing::interleaved);
  EXPECT_EQ(rope.head_dim, 64);
  EXPECT_EQ(rope.kv_heads, 4);
  EXPECT_EQ(rope.theta, 1e4);
  EXPECT_EQ(rope.scaling.kind, Scaling::Kind::none);
}

TEST(Params, ScaledRopeIsThatOfTheModelsGeneration) {
  const Scaling third = main_rope(params(R"("use_scaled_rope": true)")).scaling;
  EXPECT_EQ(third.kind, Scaling::Kind::llama3);
  EXPECT_EQ(third.factor, 8);
  EXPECT_EQ(third.high_freq_factor, 4);
  EXPECT_EQ(third.original_length, 8192);

  const RopeDescription fourth =
      main_rope(params(R"("use_scaled_rope": true, "use_qk_norm": true, "moe_args": {})"));
  EXPECT_EQ(fourth.scaling.factor, 16);
  EXPECT_EQ(fourth.scaling.high_freq_factor, 1);
  EXPECT_TRUE(fourth.qk_norm.norm.after_rotation);
  EXPECT_FALSE(fourth.qk_norm.weight);
}

TEST(Params, ScaledRopeAtTheSizesOfTheSmallLlamasFitsTwoFactors) {
  for (const int dim : {2048, 3072}) {
    const std::string config = params(R"("use_scaled_rope": true)", dim);
    EXPECT_TRUE(fails_with([&] { return parse_model(config); }, {"of 32", "of 8", "--scaling"},
                           ErrorCode::unsupported));
    EXPECT_EQ(main_rope(config, {.scaling = R"({"type": "linear", "factor": 3})"}).scaling.factor,
              3);
    const std::string told = params(R"("use_scaled_rope": true, "rope_scale_factor": 32)", dim);
    EXPECT_EQ(main_rope(told).scaling.factor, 32);
    EXPECT_EQ(main_rope(params(R"("use_scaled_rope": false)", dim)).scaling.factor, 1);
  }
}

TEST(Params, ExecuTorchsFileWithAllOfMistralsKeysIsNotMistrals) {
  const RopeDescription rope = main_rope(params(R"("head_dim": 128, "hidden_dim": 64,
      "use_hf_rope": true, "partial_rotary_factor": 0.25, "use_qk_norm": true,
      "qk_norm_before_rope": true, "rms_norm_add_unit_offset": true)"));
  EXPECT_EQ(rope.pairing, Pairing::half_split);
  EXPECT_EQ(rope.rotary_dim, 32);
  EXPECT_EQ(rope.qk_norm.norm.epsilon, 0.5);
  EXPECT_EQ(rope.qk_norm.norm.weight_offset, 1);
  EXPECT_FALSE(rope.qk_norm.norm.after_rotation);
}

TEST(Params, ExecuTorchsNormFollowsTheRotationUnlessTold) {
  const ModelNorm norm = main_rope(params(R"("use_qk_norm": true)")).qk_norm;
  EXPECT_TRUE(norm.norm.after_rotation);
  EXPECT_TRUE(norm.weight);
  EXPECT_FALSE(main_rope(params(R"("use_qk_norm": true, "qk_norm_affine": false)")).qk_norm.weight);
  EXPECT_EQ(main_rope(params(R"("qk_norm_before_rope": true)")).qk_norm.norm.scope,
            NormScope::none);
}

TEST(Params, ALocalThetaGivesTwoRopes) {
  const ModelDescription model = parse_model(params(R"("rope_theta": 9, "local_rope_theta": 5)"));
  ASSERT_EQ(model.ropes.size(), 2U);
  EXPECT_EQ(model.ropes[0].name, "text.sliding_attention");
  EXPECT_EQ(model.ropes[0].theta, 5);
  EXPECT_EQ(model.ropes[1].theta, 9);
}

TEST(Params, LongropeHasItsFactorsAtTheTopLevel) {
  const RopeDescription rope = main_rope(params(R"("use_hf_rope": true, "head_dim": 2,
      "rope_scaling_short_factor": [2], "rope_scaling_long_factor": [4],
      "original_max_position_embeddings": 16, "max_position_embeddings": 64)"));
  EXPECT_EQ(pair_frequencies(rope, 16).radians_per_position[0], 0.5);
  EXPECT_EQ(pair_frequencies(rope, 17).radians_per_position[0], 0.25);
  EXPECT_DOUBLE_EQ(rope.scaling.scale, std::sqrt(1 + std::log(4) / std::log(16)));
}

TEST(Params, WhatOnlyTheOtherPairingReadsIsRefused) {
  constexpr ErrorCode kCode = ErrorCode::unsupported;
  EXPECT_TRUE(refused(params(R"("partial_rotary_factor": 0.5)"), "--rotary-dim", kCode));
  EXPECT_TRUE(
      refused(params(R"("use_hf_rope": true, "use_scaled_rope": true)"), "--scaling", kCode));
  EXPECT_TRUE(refused(params(R"("use_hf_rope": "false")"), "must be true or false"));
}

}  // namespace
}  // namespace ropejit::test
