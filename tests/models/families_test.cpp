#include "models/families.hpp"

#include <cmath>
#include <string>
#include <vector>

#include "tests/models/support.hpp"

// Families whose code comes with their checkpoints, and fields that only a few families have.

namespace ropejit::test {
namespace {

constexpr const char* kMistralParams = R"("dim": 4096, "n_layers": 34, "n_heads": 32,
    "n_kv_heads": 8, "head_dim": 128, "hidden_dim": 14336, "norm_eps": 1e-5, "rope_theta": 1e6)";

std::string mistral_params(const std::string& more) {
  return std::string("{") + kMistralParams + more + "}";
}

TEST(Families, EveryTypeIsDescribedOrRefusedWithAnError) {
  int described = 0;
  for (const std::string& type : known_model_types()) {
    try {
      described += static_cast<int>(!parse_model("{}", {.model_type = type}).ropes.empty());
    } catch (const Error& error) {
      EXPECT_STRNE(error.what(), "") << type;
    }
  }
  EXPECT_GT(described, 300);
}

TEST(Families, EveryRefusedFamilyPointsToPatch) {
  int refusals = 0;
  for (const std::string& type : known_model_types()) {
    const models::Json row = models::Families::built_in().row(type);
    if (!row.contains("@unsupported") || row.contains("@tower")) continue;
    EXPECT_TRUE(fails_with([&] { return parse_model("{}", {.model_type = type}); },
                           {row.at("@unsupported").get<std::string>(), "rope_jit.patch"},
                           ErrorCode::unsupported));
    ++refusals;
  }
  EXPECT_GT(refusals, 0);
}

TEST(Families, HunyuansAlphaRaisesThetaAtEveryLength) {
  const std::string config = config_of("hunyuan_v1_dense", R"("head_dim": 128, "rope_theta": 1e4,
      "rope_scaling": {"type": "dynamic", "alpha": 1000, "factor": 1, "beta_fast": 32})");
  const RopeDescription rope = main_rope(config);
  EXPECT_DOUBLE_EQ(rope.theta, 1e4 * std::pow(1000, 128.0 / 126));
  EXPECT_EQ(rope.scaling.kind, Scaling::Kind::none);
  EXPECT_EQ(main_rope(config, {.theta = 7}).theta, 7);
  EXPECT_TRUE(
      refused(config_of("hunyuan_v1_dense", R"("rope_scaling": {"type": "dynamic", "alpha": -1})"),
              "rope_scaling.alpha is -1"));
}

TEST(Families, ChatGlmRotatesHalfOfAHeadAndItsRatioMultipliesTheta) {
  const std::string fields = R"("kv_channels": 64, "num_attention_heads": 16, "original_rope": true,
      "multi_query_attention": true, "multi_query_group_num": 2)";
  const RopeDescription rope = main_rope(config_of("chatglm", fields + R"(, "rope_ratio": 500)"));
  EXPECT_EQ(rope.head_dim, 64);
  EXPECT_EQ(rope.rotary_dim, 32);
  EXPECT_EQ(rope.pairing, Pairing::interleaved);
  EXPECT_EQ(rope.theta, 5e6);
  EXPECT_EQ(rope.kv_heads, 2);
  EXPECT_EQ(main_rope(config_of("chatglm", fields)).theta, 1e4);
  EXPECT_TRUE(refused(config_of("chatglm", R"("position_encoding_2d": true)"), "ChatGLM-6B",
                      ErrorCode::unsupported));
}

TEST(Families, ChatGlmsRatioOf16FitsTwoModels) {
  const std::string config = config_of("chatglm", R"("rope_ratio": 16)");
  EXPECT_TRUE(fails_with([&] { return parse_model(config); }, {"--theta 10000", "--theta 160000"},
                         ErrorCode::unsupported));
  const RopeDescription rope =
      main_rope(config, {.theta = 1e4, .scaling = R"({"rope_type": "linear", "factor": 16})"});
  EXPECT_DOUBLE_EQ(pair_frequencies(rope).radians_per_position[1], std::pow(1e4, -1.0 / 32) / 16);
  EXPECT_EQ(main_rope(config, {.theta = 1.6e5}).theta, 1.6e5);
  EXPECT_EQ(main_rope(config_of("chatglm", R"("original_rope": false)")).pairing,
            Pairing::half_split);
}

TEST(Families, FirstQwenWaitsForAWordOnItsDynamicTheta) {
  const std::string config = config_of("qwen", R"("kv_channels": 64, "rotary_emb_base": 500)");
  EXPECT_TRUE(refused(config, "--scaling none", ErrorCode::unsupported));
  EXPECT_EQ(main_rope(config, {.scaling = "none"}).theta, 500);
  EXPECT_EQ(main_rope(config_of("qwen", R"("use_dynamic_ntk": false)")).rotary_dim, 128);
}

TEST(Families, LingRotatesAFractionAfterItsNorm) {
  const RopeDescription rope = main_rope(config_of(
      "bailing_moe", R"("head_dim": 64, "partial_rotary_factor": 0.25, "use_qk_norm": true)"));
  EXPECT_EQ(rope.pairing, Pairing::half_split);
  EXPECT_EQ(rope.rotary_dim, 16);
  EXPECT_EQ(rope.qk_norm.norm.scope, NormScope::per_head);
}

TEST(Families, OvisSoundTurnsTheChannelsOfWansFramesMoreSlowly) {
  const RopeDescription rope = main_rope(config_of("t2a", R"("dim": 256, "num_heads": 2,
      "freq_dim": 8, "temporal_rope_scaling_factor": 0.25)"));
  EXPECT_EQ(rope.split, PerAxis{22});
  EXPECT_DOUBLE_EQ(pair_frequencies(rope).radians_per_position[1], std::pow(1e4, -1.0 / 22) / 4);
}

TEST(Families, QwensTalkerDealsItsSectionsIfTheyAreInterleaved) {
  const ModelDescription model = parse_model(config_of("qwen3_tts", R"("talker_config": {
      "head_dim": 16, "rope_scaling": {"mrope_section": [4, 2, 2], "interleaved": true}})"));
  ASSERT_EQ(model.ropes.size(), 2U);
  EXPECT_EQ(model.ropes[0].axis_order, AxisOrder::round_robin);
  EXPECT_EQ(model.ropes[0].pairing, Pairing::half_split);
  EXPECT_EQ(model.ropes[1].split, PerAxis{64});
}

TEST(Families, MimosSlidingLayersHaveAThetaUnderAnotherName) {
  const ModelDescription model =
      parse_model(config_of("mimo_v2_flash", R"("rope_theta": 900, "swa_rope_theta": 500)"));
  ASSERT_EQ(model.ropes.size(), 2U);
  EXPECT_EQ(model.ropes[0].theta, 900);
  EXPECT_EQ(model.ropes[1].theta, 500);
  EXPECT_EQ(model.ropes[1].rotary_dim, 64);
}

TEST(Families, KimisOwnVisionTowerWaitsForItsPairing) {
  const std::string config = config_of("kimi_k25", R"("text_config": {},
      "vision_config": {"vt_hidden_size": 64, "vt_num_attention_heads": 4})");
  EXPECT_EQ(parse_model(config).unsupported.at(0).name, "vision");
  const RopeDescription rope =
      main_rope(config, {.model_type = "kimi_k25_vision", .pairing = Pairing::interleaved});
  EXPECT_EQ(rope.head_dim, 16);
  EXPECT_TRUE(rope.reversed_axes);
}

TEST(Families, MistralsParamsAreKnownByTheirKeysAndAreInterleaved) {
  const RopeDescription rope = main_rope(mistral_params(""));
  EXPECT_EQ(rope.pairing, Pairing::interleaved);
  EXPECT_EQ(rope.theta, 1e6);
  EXPECT_EQ(rope.heads, 32);
  EXPECT_EQ(rope.kv_heads, 8);

  const ModelDescription seeing = parse_model(mistral_params(
      R"(, "vision_encoder": {"hidden_size": 1024, "num_attention_heads": 16, "rope_theta": 500})"));
  ASSERT_EQ(seeing.ropes.size(), 2U);
  EXPECT_EQ(seeing.ropes[1].theta, 500);
  EXPECT_EQ(seeing.ropes[1].pairing, Pairing::interleaved);
  EXPECT_EQ(seeing.ropes[1].ladder, Ladder::dealt);
}

TEST(Families, MistralsYarnBlockHasNamesOfItsOwn) {
  const auto with = [](const std::string& apply_scale) {
    return main_rope(mistral_params(R"(, "yarn": {"factor": 16, "beta": 24, "alpha": 2,
        "original_max_position_embeddings": 16384, "apply_scale": )" +
                                    apply_scale + "}"));
  };
  const Scaling scaling = with("false").scaling;
  EXPECT_EQ(scaling.kind, Scaling::Kind::yarn);
  EXPECT_EQ(scaling.factor, 16);
  EXPECT_EQ(scaling.original_length, 16384);
  EXPECT_EQ(scaling.beta_fast, 24);
  EXPECT_EQ(scaling.beta_slow, 2);
  EXPECT_EQ(scaling.scale, 1);
  EXPECT_DOUBLE_EQ(with("true").scaling.scale, 1 + 0.1 * std::log(16));
}

TEST(Families, ListsByLayerGiveEachLayerTypeItsOwnValues) {
  const std::string layers = R"("partial_rotary_factors": [0.5, 1, 1],
      "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
      "rope_scaling": {"rope_type": "linear", "factor": 2},
      "yarn_only_types": ["full_attention"], )";
  const ModelDescription model =
      parse_model(config_of("step3p5", layers + R"("rope_theta": [5e6, 1e4, 1e4])"));
  ASSERT_EQ(model.ropes.size(), 2U);
  EXPECT_EQ(model.ropes[0].theta, 5e6);
  EXPECT_EQ(model.ropes[0].rotary_dim, 64);
  EXPECT_EQ(model.ropes[0].scaling.factor, 2);
  EXPECT_EQ(model.ropes[1].theta, 1e4);
  EXPECT_EQ(model.ropes[1].rotary_dim, 128);
  EXPECT_EQ(model.ropes[1].scaling.kind, Scaling::Kind::none);
  EXPECT_TRUE(refused(config_of("step3p5", layers + R"("rope_theta": [5e6, 1e4, 2e4])"),
                      "rope_theta[2] is 20000", ErrorCode::unsupported));
}

TEST(Families, KimiHasLatentAttentionAloneOrAsAPart) {
  const std::string text = config_of("kimi_k2", R"("num_attention_heads": 64, "rope_theta": 5e4)");
  for (const std::string& config : {text, config_of("kimi_k25", R"("text_config": )" + text)}) {
    const RopeDescription rope = main_rope(config);
    EXPECT_EQ(rope.rotary_offset, 128);
    EXPECT_EQ(rope.rotary_dim, 64);
    EXPECT_EQ(rope.pairing, Pairing::interleaved);
    EXPECT_EQ(rope.theta, 5e4);
  }
}

TEST(Families, OnlyLatentAttentionHasALatent) {
  const auto latent_of = [](const std::string& type, std::size_t rope = 0) {
    return parse_model(config_of(type, R"("kv_lora_rank": 256)")).ropes.at(rope).latent_dim;
  };
  EXPECT_EQ(latent_of("deepseek_v3"), 256);
  EXPECT_EQ(latent_of("deepseek_v32"), 256);
  EXPECT_EQ(latent_of("deepseek_v32", 1), 0);  // The indexer.
  EXPECT_EQ(latent_of("llama"), 0);
}

TEST(Families, DescendantsOfLlamaRotateWholeHeadsHalfSplit) {
  for (const char* type : {"deepseek", "internlm2", "mimo", "minicpm", "nemotron-nas"}) {
    const RopeDescription rope = main_rope(config_of(type, R"("hidden_size": 512, "rope_theta": 7,
        "num_attention_heads": 8, "rope_scaling": {"type": "linear", "factor": 2})"));
    EXPECT_EQ(rope.rotary_dim, 64) << type;
    EXPECT_EQ(rope.pairing, Pairing::half_split) << type;
    EXPECT_EQ(rope.theta, 7) << type;
    EXPECT_EQ(rope.scaling.factor, 2) << type;
  }
}

TEST(Families, ConfigsThatSwitchTheRopeOffAreRefused) {
  constexpr ErrorCode kCode = ErrorCode::unsupported;
  EXPECT_TRUE(refused(config_of("falcon", R"("alibi": true)"), "no RoPE, since alibi", kCode));
  EXPECT_TRUE(refused(config_of("baichuan", R"("hidden_size": 5120)"), "ALiBi", kCode));
  EXPECT_TRUE(refused(config_of("olmo_hybrid", R"("rope_theta": null)"), "no RoPE", kCode));
  EXPECT_TRUE(refused(R"({"model_type": "nemotron_h"})", "no RoPE", kCode));
  EXPECT_EQ(main_rope(config_of("baichuan", R"("max_position_embeddings": 4096)")).head_dim, 128);
}

TEST(Families, APairingDoesNotUnlockARefusedType) {
  const std::string config = config_of("nanochat", R"("head_dim": 64, "rope_theta": 9)");
  EXPECT_TRUE(fails_with([&] { return parse_model(config, {.pairing = Pairing::half_split}); },
                         {"the other way"}, ErrorCode::unsupported));
}

TEST(Families, ModelMayGiveItsPartOtherDefaults) {
  EXPECT_EQ(main_rope(config_of("voxtral", R"("text_config": {})")).theta, 1e8);
  EXPECT_EQ(main_rope(config_of("voxtral", R"("text_config": {"rope_theta": 5})")).theta, 5);
}

TEST(Families, GlmsTextFieldsMayStandAtTheTopLevel) {
  for (const char* type : {"glm4v", "glm4v_moe"}) {
    const RopeDescription rope = main_rope(config_of(type, R"("num_attention_heads": 32,
        "partial_rotary_factor": 0.5, "rope_theta": 5)"));
    EXPECT_EQ(rope.theta, 5);
    EXPECT_EQ(rope.split, (PerAxis{8, 12, 12}));
  }
}

TEST(Families, PartsThatNestForEverAreRefused) {
  std::string config = R"({"model_type": "llama"})";
  for (int level = 0; level < 8; ++level) {
    config = config_of("llava", config.insert(0, R"("text_config": )"));
  }
  EXPECT_TRUE(refused(config, "nest more than"));
}

}  // namespace
}  // namespace ropejit::test
