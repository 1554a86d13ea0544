#include <initializer_list>
#include <string>
#include <string_view>

#include "tests/models/support.hpp"

namespace ropejit::test {
namespace {

constexpr Pairing kHalf = Pairing::half_split;

testing::AssertionResult names(const std::string& config,
                               std::initializer_list<std::string_view> words,
                               const RopeOptions& options = {}) {
  return fails_with([&] { return parse_model(config, options); }, words, ErrorCode::unsupported);
}

void expect_read(const std::string& config, const RopeOptions& options = {}) {
  EXPECT_NO_THROW((void)parse_model(config, options)) << config;
}

TEST(Unread, AxesOfAnUnknownFamily) {
  const std::string config = R"({"_class_name": "NovelTransformer2DModel", "dim": 3840,
      "n_heads": 30, "axes_dims": [32, 48, 48], "rope_theta": 256.0})";
  RopeOptions options{.pairing = Pairing::interleaved};
  EXPECT_TRUE(names(config, {"axes_dims", "--split"}, options));
  options.split = {32, 48, 48};
  EXPECT_EQ(main_rope(config, options).split, (PerAxis{16, 24, 24}));
}

TEST(Unread, SecondTheta) {
  const std::string config = config_of("llama", R"("rope_theta": 5000000, "swa_rope_theta": 7)");
  EXPECT_TRUE(names(config, {"swa_rope_theta", "--theta"}));
  EXPECT_EQ(main_rope(config, {.theta = 7}).theta, 7);
  EXPECT_EQ(main_rope(config, {.scaling = R"({"rope_theta": 7})"}).theta, 7);
  EXPECT_TRUE(names(config_of("llama", R"("layer_rope_theta": [1e4, 0, 7])"),
                    {"layer_rope_theta", "--theta"}));
}

TEST(Unread, ThetaOneLevelDown) {
  EXPECT_TRUE(names(config_of("llama", R"("attn_config": {"rope_theta": 5})"),
                    {"attn_config.rope_theta", "--theta"}));
  EXPECT_TRUE(names(config_of("novel", R"("head_dim": 8, "mixer": {"rotary_base": 5})"),
                    {"mixer.rotary_base", "--theta"}, {.model_type = "llama"}));
}

TEST(Unread, AlphaOfADynamicScaling) {
  EXPECT_TRUE(names(
      config_of("llama", R"("rope_scaling": {"type": "dynamic", "alpha": 1000, "factor": 1})"),
      {"rope_scaling.alpha", "--theta"}));
}

TEST(Unread, AttnFactorIsGivenWithBothScales) {
  EXPECT_TRUE(names(config_of("qwen3", R"("rope_scaling": {"rope_type": "yarn", "factor": 4,
      "attn_factor": 0.8782488562869419, "original_max_position_embeddings": 32768})"),
                    {"attn_factor", "1.1386", "1.0000", "attention_factor in --scaling"}));
}

TEST(Unread, YarnBlockOfMistralInAnotherFamily) {
  const std::string config = config_of("llama", R"("yarn": {"factor": 16})");
  EXPECT_TRUE(names(config, {"\"yarn\"", "--scaling"}));
  expect_read(config, {.scaling = "none"});
}

TEST(Unread, KeyThatAnotherOverridesIsNamedWithIt) {
  EXPECT_TRUE(names(config_of("llama", R"("rope_theta": 5, "rope_parameters": {"rope_theta": 7})"),
                    {"\"rope_theta\" is 5", "\"rope_parameters.rope_theta\""}));
  EXPECT_TRUE(names(config_of("llama", R"("rope_parameters": {"rope_theta": 7},
      "rope_scaling": {"type": "linear", "factor": 2})"),
                    {"\"rope_parameters.rope_theta\" is 7", "theta is 10000"}));
  EXPECT_TRUE(names(config_of("minimax_m2", R"("rotary_dim": 64, "partial_rotary_factor": 0.25)"),
                    {"\"partial_rotary_factor\" is 0.25", "\"rotary_dim\""}));
  EXPECT_TRUE(names(config_of("llama", R"("original_max_position_embeddings": 8,
      "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 16})"),
                    {"rope_scaling.original_max_position_embeddings\" is 16"}));
}

TEST(Unread, SignThatThereIsNoRope) {
  const std::string config = config_of("llama", R"("alibi": true)");
  EXPECT_TRUE(names(config, {"alibi", "may have no RoPE", "--pairing"}));
  expect_read(config, {.pairing = kHalf});
}

TEST(Unread, ManyKeysBelowAHugeOneAreSearched) {
  std::string fields = R"("head_dim": 8, "rope_theta": 9, ")";
  fields.append(kMaxConfigBytes / 2, 'k').append(R"(": {"rope_theta": 5)");
  for (int key = 0; key < 100'000; ++key) fields += ", \"" + std::to_string(key) + "\": 1";
  EXPECT_TRUE(names(config_of("novel", fields + "}"), {"--theta"}, {.pairing = kHalf}));
}

TEST(Unread, KeysThatChangeNoRotationAreNoReasonToRefuse) {
  expect_read(config_of("llama", R"("apply_rope_fusion": true, "rope_impl": "triton",
      "rope_full_precision": true, "max_rope_len": 64, "vision_rope_theta": 5, "use_mrope": false,
      "properties": 3, "quantization": {"model.rotary_emb": true},
      "audio_config": {"rope_theta": 5})"));
  expect_read(config_of("modernbert", R"("position_embedding_type": "absolute")"));
  expect_read(config_of("llama", R"("rope_scaling": {"rope_type": "dynamic", "factor": 2,
      "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64})"));
  expect_read(config_of("qwen3_vl_text", R"("rope_scaling": {"mrope_section": [24, 20, 20],
      "interleaved": true, "mrope_interleaved": true}, "use_mrope": true)"));
}

TEST(Unread, KeysThatAgreeOrAreBesideTheRotationAreAccepted) {
  expect_read(config_of("llama", R"("partial_rotary_factor": 1.0, "rope_scaling": null,
      "rope_theta": 7, "rope_parameters": {"rope_theta": 7.0, "rope_type": "default"})"));
  expect_read(config_of("qwen2_5_vl", R"("rope_theta": 1e6, "text_config": {},
      "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]})"));
  expect_read(config_of("deepseek_v3", R"("head_dim": 64, "rope_scaling": {"type": "yarn",
      "factor": 40, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 4096})"));
  expect_read(config_of("gemma3_text", R"("layer_types": ["full_attention"], "rope_parameters": {
      "full_attention": {"rope_theta": 5}, "sliding_attention": {"rope_theta": 7}})"));
  expect_read(config_of("llama", R"("rope_theta": 7, "layer_rope_theta": [7, 0, 7.0])"));
  expect_read(config_of("glm5_next", R"("text_config": {"qk_rope_head_dim": 0})"));
  expect_read(config_of("llama4_text", R"("no_rope_layers": [1, 0])"));
  expect_read(R"({"_class_name": "WanTransformer3DModel", "rope_max_seq_len": 1024})");
}

TEST(Unread, KeyOfAnotherTowerRefusesThatTowerAlone) {
  const std::string config = config_of("qwen3_vl", R"("vision_config": {"rope_ratio": 2})");
  const ModelDescription model = parse_model(config);
  EXPECT_EQ(model.ropes.size(), 1U);
  EXPECT_NE(model.unsupported.at(0).reason.find("to qwen3_vl_vision"), std::string::npos);
  EXPECT_EQ(main_rope(config, {.model_type = "qwen3_vl_vision", .theta = 7}).head_dim, 72);
}

}  // namespace
}  // namespace ropejit::test
