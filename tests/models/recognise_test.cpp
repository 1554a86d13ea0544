#include <string>

#include "tests/models/support.hpp"

// Files whose type or fields do not stand where a class of transformers has them.

namespace ropejit::test {
namespace {

constexpr ErrorCode kUnsupported = ErrorCode::unsupported;

std::string holding(const std::string& key) {
  return '"' + key + "\": " + config_of("qwen2", R"("head_dim": 32, "rope_theta": 700)");
}

TEST(Recognise, KnownModelIsFoundInAnUnknownWrapper) {
  for (const char* key : {"llm_config", "transformer_layer_config", "backbone"}) {
    for (const std::string& config : {config_of("novel", holding(key)), "{" + holding(key) + "}"}) {
      EXPECT_EQ(main_rope(config).theta, 700) << config;
      EXPECT_EQ(main_rope(config, {.model_type = "llama"}).theta, 700) << config;
      EXPECT_EQ(main_rope(config, {.model_type = "llama"}).head_dim, 32) << config;
    }
  }
  const std::string deep =
      config_of("novel", R"("thinker_config": {)" + holding("text_config") + "}");
  EXPECT_EQ(main_rope(deep).theta, 700);
  EXPECT_EQ(main_rope(config_of("llava", holding("llm_config"))).theta, 700);
  EXPECT_EQ(main_rope(config_of("llava_llama", holding("llm_cfg"))).model_type, "qwen2");
}

TEST(Recognise, OtherPartsOfAnUnknownWrapperAreListed) {
  const ModelDescription model = parse_model(config_of("novel", holding("llm_config") + R"(,
      "audio_config": {"model_type": "mimi", "num_attention_heads": 8}, "vision_config": {})"));
  ASSERT_EQ(model.ropes.size(), 2U);
  EXPECT_EQ(model.ropes[1].name, "audio");
  EXPECT_EQ(model.unsupported.at(0).name, "vision");
}

TEST(Recognise, WrapperOfTwoModelsOrWithHeadsOfItsOwnIsNotGuessed) {
  const std::string two = config_of("novel", holding("draft") + ", " + holding("target"));
  EXPECT_TRUE(refused(two, R"("draft" and "target")"));
  EXPECT_THROW((void)parse_model(two, {.model_type = "llama"}), Error);
  EXPECT_TRUE(refused(config_of("novel", R"("num_heads": 4, )" + holding("teacher")), "is unknown",
                      kUnsupported));
  EXPECT_TRUE(refused(config_of("novel", R"("rope_theta": 5, )" + holding("llm_config")),
                      "\"rope_theta\" is 5", kUnsupported));
}

TEST(Recognise, ArchitectureStandsInForAnUnknownType) {
  const std::string sizes = R"("hidden_size": 64, "num_attention_heads": 2, "architectures": )";
  EXPECT_EQ(main_rope(config_of("novel", sizes + R"(["Qwen3MoeForCausalLM"])")).model_type,
            "qwen3_moe");
  EXPECT_EQ(main_rope(config_of("llava", sizes + R"(["LlavaLlamaForCausalLM"])")).head_dim, 32);
  EXPECT_TRUE(
      refused(config_of("novel", sizes + R"(["NovelForCausalLM"])"), "is unknown", kUnsupported));
  EXPECT_TRUE(refused(R"({"architectures": ["LlamaForCausalLM"]})", "no model_type", kUnsupported));
}

TEST(Recognise, WrappersFieldsMayStandAtTheTopLevelWithTheirTheta) {
  EXPECT_EQ(parse_model(config_of("gemma3", R"("head_dim": 8, "rope_theta": 9)")).ropes.at(1).theta,
            9);
  EXPECT_TRUE(refused(config_of("gemma3", R"("head_dim": 8)"), "text_config is missing"));
}

TEST(Recognise, SizeUnderAnotherNameBeatsTheClassDefault) {
  const RopeDescription rope = main_rope(
      R"({"d_model": 96, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 0.5, "rope_theta": 9})",
      {.model_type = "qwen3_moe"});
  EXPECT_EQ(rope.head_dim, 24);
  EXPECT_EQ(rope.kv_heads, 2);
  EXPECT_EQ(rope.qk_norm.norm.epsilon, 0.5);
  EXPECT_EQ(main_rope(config_of("qwen3", R"("kv_channels": 16)")).head_dim, 16);
  // There, hidden_size is the width of the language model.
  EXPECT_EQ(main_rope(config_of("qwen2_vl_vision", R"("hidden_size": 64)")).head_dim, 80);
}

TEST(Recognise, MlxChoosesThePairing) {
  EXPECT_EQ(main_rope(config_of("qwen2", R"("rope_traditional": true)")).pairing,
            Pairing::interleaved);
  const std::string sizes = R"("dim": 64, "n_heads": 2, "n_layers": 1, "norm_eps": 1e-5)";
  EXPECT_EQ(main_rope(config_of("llama", sizes)).pairing, Pairing::interleaved);
  EXPECT_EQ(main_rope(config_of("llama", sizes + R"(, "rope_traditional": false)")).pairing,
            Pairing::half_split);
}

}  // namespace
}  // namespace ropejit::test
