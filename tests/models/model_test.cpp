#include <cmath>
#include <cstdint>
#include <limits>
#include <string>

#include <nlohmann/json.hpp>

#include "tests/models/support.hpp"

// The Python tests compare every family with its own code. These cover the reader's rules.

namespace ropejit::test {
namespace {

TEST(Model, ReportHoldsEveryField) {
  auto report = nlohmann::json::parse(json_text(parse_model(config_of(
      "qwen3", R"("hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8,
                  "rope_theta": 1e6, "torch_dtype": "bfloat16")"))));
  EXPECT_TRUE(report["ropes"][0].value("checked_against", "").starts_with("transformers 5."));
  report["ropes"][0].erase("checked_against");
  EXPECT_EQ(report, nlohmann::json::parse(R"({"unsupported": [], "ropes": [{
      "name": "text", "model_type": "qwen3", "head_dim": 128, "rotary_dim": 128,
      "rotary_offset": 0, "interleaved": false, "split": [64], "axis_order": "sections",
      "ladder": "shared", "theta": 1e6, "scaling": "none", "scale": 1,
      "scaling_parameters": {"rope_type": "none"}, "positions": "ids", "heads": 16, "kv_heads": 8,
      "dtype": "bf16",
      "pairing": "half", "model_pairing": "half",
      "qk_norm": {"scope": "per_head", "epsilon": 1e-6, "weight_offset": 0, "kind": "rms",
                  "after": false, "weight": true, "bias": false, "head_weights": false}}]})"));
}

TEST(Model, WanOwnFormatIsReadDespiteItsModelType) {
  const RopeDescription rope =
      main_rope(config_of("t2v", R"("_class_name": "WanModel", "dim": 1536, "num_heads": 12)"));
  EXPECT_EQ(rope.split, (PerAxis{22, 21, 21}));
  EXPECT_EQ(rope.pairing, Pairing::interleaved);
  EXPECT_EQ(rope.qk_norm.norm.scope, NormScope::across_heads);
  EXPECT_TRUE(rope.grid);
}

TEST(Model, LatentAttentionRotatesTheLastChannels) {
  const RopeDescription rope = main_rope(config_of("deepseek_v3", R"("head_dim": 64)"));
  EXPECT_EQ(rope.head_dim, 192);
  EXPECT_EQ(rope.rotary_offset, 128);
  EXPECT_EQ(rope.kv_heads, 1);
  EXPECT_EQ(rope.pairing, Pairing::interleaved);
  EXPECT_EQ(rope.model_pairing, Pairing::interleaved_to_half);
}

TEST(Model, NormMayBeOfAnotherKindWithWeightsForEachHead) {
  const RopeDescription rope = main_rope(config_of("cohere", R"("use_qk_norm": true)"));
  EXPECT_EQ(rope.qk_norm.norm.kind, NormKind::layer);
  EXPECT_TRUE(rope.qk_norm.head_weights);
  EXPECT_FALSE(rope.qk_norm.bias);
}

TEST(Model, GridOfTheTrainedProportionsIsSpreadEvenly) {
  const Grid grid = fit_grid({.split = {8, 12, 12}, .trained_grid = {30, 45}}, {2, 4, 6});
  for (std::size_t axis = 0; axis < 3; ++axis) {
    EXPECT_EQ(grid.shift[axis], 0);
    EXPECT_EQ(grid.step[axis], axis == 0 ? 1 : 7.5);
  }
}

TEST(Model, MiniMaxRotatesTheChannelsThatItsFileNames) {
  EXPECT_EQ(main_rope(config_of("minimax_m2", R"("rotary_dim": 64)")).rotary_dim, 64);
}

TEST(Model, NullHeadCountIsDerivedAndAnAbsentOneDefaults) {
  EXPECT_EQ(main_rope(config_of("mistral", R"("num_key_value_heads": null)")).kv_heads, 32);
  EXPECT_EQ(main_rope(config_of("mistral", R"("hidden_size": 4096)")).kv_heads, 8);
}

TEST(Model, RoundRobinSectionsAreBounds) {
  EXPECT_EQ(main_rope(config_of("qwen3_vl_text", R"("head_dim": 16)")).split, (PerAxis{3, 3, 2}));
}

TEST(Model, ScalingSkipsGemmasSlidingLayers) {
  const ModelDescription model = parse_model(config_of("gemma3_text", R"(
      "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 500}},
      "rope_scaling": {"type": "linear", "factor": 8})"));
  ASSERT_EQ(model.ropes.size(), 2U);
  EXPECT_EQ(model.ropes[0].name, "text.sliding_attention");
  EXPECT_EQ(model.ropes[0].scaling.kind, Scaling::Kind::none);
  EXPECT_EQ(model.ropes[1].scaling.factor, 8);
  EXPECT_EQ(model.ropes[1].theta, 500);
}

TEST(Model, LayerTypeThatNoLayerHasIsLeftOut) {
  const ModelDescription model =
      parse_model(config_of("gemma4_text", R"("layer_types": ["full_attention"])"));
  ASSERT_EQ(model.ropes.size(), 1U);
  EXPECT_EQ(model.ropes[0].head_dim, 512);
}

TEST(Model, MiniMaxVisionHasThreeEqualAxesAndLeavesTheRest) {
  const RopeDescription rope = main_rope(R"({"model_type": "minimax_m3_vl_vision"})");
  EXPECT_EQ(rope.head_dim, 80);
  EXPECT_EQ(rope.rotary_dim, 78);
  EXPECT_EQ(rope.split, (PerAxis{13, 13, 13}));
}

TEST(Model, UnsupportedTowerIsNamedBesideTheOthers) {
  for (const std::string& config :
       {config_of("llava",
                  R"("text_config": {}, "vision_config": {"model_type": "mlcd_vision_model"})"),
        config_of("llava", R"("text_config": {}, "vision_config": {"model_type": "novel"})")}) {
    const ModelDescription model = parse_model(config);
    EXPECT_TRUE(model.ropes.front().name.starts_with("text"));
    ASSERT_EQ(model.unsupported.size(), 1U);
    EXPECT_EQ(model.unsupported[0].name, "vision");
  }
  EXPECT_TRUE(parse_model(config_of("gemma4", R"("vision_config": null)")).unsupported.empty());
}

TEST(Model, UnknownTypeIsRefusedUntilOptionsSupplyWhatIsMissing) {
  const std::string config = config_of("novel", R"("hidden_size": 256, "num_attention_heads": 4,
                                                   "rotary_pct": 0.5)");
  EXPECT_TRUE(refused(config, "\"novel\" is unknown", ErrorCode::unsupported));
  EXPECT_TRUE(refused(config, "--pairing", ErrorCode::unsupported));
  EXPECT_TRUE(fails_with([&] { return parse_model(config, {.pairing = Pairing::interleaved}); },
                         {"--theta (Python: theta=)"}, ErrorCode::invalid_argument));
  const RopeDescription rope = main_rope(config, {.pairing = Pairing::interleaved, .theta = 500});
  EXPECT_EQ(rope.rotary_dim, 32);
  EXPECT_EQ(rope.pairing, Pairing::interleaved);
  EXPECT_EQ(main_rope(config, {.model_type = "mixtral", .rotary_dim = 32}).theta, 1e6);
  EXPECT_TRUE(fails_with([&] { return parse_model(config, {.model_type = ".decoder"}); },
                         {"not a known type"}, ErrorCode::unsupported));
}

TEST(Model, UnknownScalingIsRefusedUntilReplaced) {
  const std::string config = config_of("llama", R"("rope_scaling": {"type": "novel"})");
  EXPECT_TRUE(refused(config, "rope_scaling.type is \"novel\"", ErrorCode::unsupported));
  EXPECT_TRUE(refused(config, "--scaling (Python: scaling=)", ErrorCode::unsupported));
  EXPECT_EQ(main_rope(config, {.scaling = "none"}).scaling.kind, Scaling::Kind::none);
  EXPECT_EQ(
      main_rope(config, {.scaling = R"({"type": "dynamic", "factor": 2})"}).scaling.original_length,
      2048);
}

TEST(Model, OptionsChangeOnlyTheMainTower) {
  const ModelDescription model = parse_model(config_of("qwen3_vl", R"("x": 1)"), {.theta = 7});
  ASSERT_EQ(model.ropes.size(), 2U);
  EXPECT_EQ(model.ropes[0].theta, 7);
  EXPECT_EQ(model.ropes[1].theta, 1e4);
}

TEST(Model, ModelWithoutRopeIsRefused) {
  EXPECT_TRUE(refused(R"({"_class_name": "CogVideoXTransformer3DModel"})",
                      "use_rotary_positional_embeddings", ErrorCode::unsupported));
}

TEST(Model, WrongValuesAreNamed) {
  const auto llama = [](const std::string& fields) { return config_of("llama", fields); };
  EXPECT_TRUE(refused(llama(R"("num_attention_heads": 0)"), "num_attention_heads is 0"));
  EXPECT_TRUE(refused(llama(R"("head_dim": "64")"), "head_dim is \"64\""));
  EXPECT_TRUE(refused(llama(R"("head_dim": 64.5)"), "whole number"));
  EXPECT_TRUE(refused(llama(R"("head_dim": 2048)"), "from 2 to 1024"));
  EXPECT_TRUE(refused(llama(R"("rope_theta": -1)"), "theta is -1"));
  EXPECT_TRUE(refused(llama(R"("rope_scaling": "yarn")"), "must be an object"));
  EXPECT_TRUE(refused(llama(R"("rope_scaling": {"type": "linear"})"), "factor is missing"));
  EXPECT_TRUE(refused(llama(R"("rope_scaling": {"factor": 2})"), "no rope_type"));
  EXPECT_TRUE(refused(config_of("qwen2_vl", R"("head_dim": 64)"), "split is [16, 24, 24]"));
  EXPECT_TRUE(refused(R"({"_class_name": "FluxTransformer2DModel", "attention_head_dim": 256})",
                      "axes_dims_rope must"));
}

TEST(Model, ArgumentsAreValidated) {
  const auto rejects = [](const RopeOptions& options, const char* words) {
    return fails_with([&] { return describe_rope(options); }, {words}, ErrorCode::invalid_argument);
  };
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max() - 1;
  EXPECT_TRUE(rejects({}, "--head-dim (Python: head_dim=)"));
  EXPECT_TRUE(rejects({.head_dim = 64, .rotary_dim = 128}, "rotary_dim is 128"));
  EXPECT_TRUE(rejects({.head_dim = 64, .rotary_dim = 3}, "rotary_dim is 3"));
  EXPECT_TRUE(rejects({.head_dim = 64, .rotary_offset = kHuge}, "rotary_offset is"));
  EXPECT_TRUE(rejects({.head_dim = 64, .theta = std::nan("")}, "theta is nan"));
  EXPECT_TRUE(rejects({.head_dim = 64, .split = {kHuge, kHuge, 36}}, "32 rotated pairs"));
  EXPECT_TRUE(rejects({.head_dim = 8, .split = {1, 3}, .axis_order = AxisOrder::round_robin},
                      "round robin"));
  EXPECT_EQ(describe_rope({.head_dim = 5, .rotary_dim = 4}).split, PerAxis{2});
  EXPECT_EQ(describe_rope({.head_dim = 128, .split = {44, 42, 42}}).split, (PerAxis{22, 21, 21}));
}

}  // namespace
}  // namespace ropejit::test
