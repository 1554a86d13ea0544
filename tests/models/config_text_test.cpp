#include <cmath>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "tests/models/support.hpp"
#include "tests/support/temporary_directory.hpp"

namespace ropejit::test {
namespace {

constexpr const char* kPlain =
    "{\"model_type\": \"llama\",\n\"head_dim\": 64,\n\"rope_theta\": 1000000}\n";

void expect_plain(const std::string& config) {
  const RopeDescription rope = main_rope(config);
  EXPECT_EQ(rope.head_dim, 64) << config;
  EXPECT_EQ(rope.theta, 1e6) << config;
}

std::string widened(const std::string& text, std::size_t before, std::size_t after) {
  std::string wide;
  for (const char letter : text) wide.append(before, '\0').append(1, letter).append(after, '\0');
  return wide;
}

TEST(ConfigText, Utf8IsReadWithOrWithoutAMark) {
  expect_plain(std::string("\xEF\xBB\xBF") + kPlain);
  expect_plain(config_of("llama", "\"caf\xC3\xA9\": 1,\r\n\"head_dim\":64,\"rope_theta\":1e6"));
}

TEST(ConfigText, OtherEncodingsAreRefusedWithTheCause) {
  EXPECT_TRUE(refused("\xFF\xFE" + widened(kPlain, 0, 1), "save it as UTF-8"));
  EXPECT_TRUE(refused(widened(kPlain, 1, 0), "save it as UTF-8"));
  EXPECT_TRUE(refused(config_of("llama", "\"path\": \"caf\xE9\""), "ill-formed UTF-8"));
}

TEST(ConfigText, PythonSpellingsAndUnknownKeysReadTheSame) {
  expect_plain(config_of("llama", R"("head_dim": 6.4e1, "rope_theta": 1E+6, "rope_scaling": null,
      "max_position_embeddings": Infinity, "limits": [NaN, -Infinity], "note": "NaN \" [[[ \\",
      "@fraction": 0.5, "@interleaved": true)"));
  EXPECT_EQ(main_rope(config_of("llama", R"("@interleaved": true)")).pairing, Pairing::half_split);
  EXPECT_EQ(main_rope(config_of("mixtral", R"("rope_theta": null)")).theta, 1e6);
}

TEST(ConfigText, NonFiniteNumberIsRefusedWhereItMatters) {
  EXPECT_TRUE(refused(config_of("llama", R"("rope_theta": Infinity)"), "rope_theta is \"Inf"));
  EXPECT_TRUE(refused(config_of("llama", R"("rope_scaling": {"type": "linear", "factor": NaN})"),
                      "rope_scaling.factor is \"NaN\""));
  EXPECT_TRUE(refused(config_of("llama", R"("rope_theta": 1e999)"), "number overflow"));
}

TEST(ConfigText, MalformedJsonIsRefusedWithItsLine) {
  EXPECT_TRUE(refused("{\"model_type\": \"llama\",\n\n}", "line 3"));
  EXPECT_TRUE(refused("", "not valid JSON"));
  EXPECT_TRUE(refused(std::string(kPlain) + '\0' + "more", "zero byte"));
  EXPECT_TRUE(refused("[1]", "must be a JSON object"));
}

TEST(ConfigText, SizeAndDepthAreLimited) {
  const auto nested = [](std::size_t depth) {
    return config_of("llama", "\"x\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']'));
  };
  EXPECT_EQ(main_rope(nested(64)).head_dim, 128);
  EXPECT_TRUE(refused(nested(65), "limit of 64 levels"));
  EXPECT_TRUE(refused(std::string(kMaxConfigBytes + 1, ' '), "limit of 16 MiB"));
}

TEST(ConfigText, NumberOfValuesIsLimited) {
  // The config, its type and the list are three values.
  const auto holding = [](std::size_t values, const std::string& item) {
    std::string list = item;
    for (std::size_t count = 4; count < values; ++count) list.append(", ").append(item);
    return config_of("llama", "\"x\": [" + list + "]");
  };
  EXPECT_EQ(main_rope(holding(kMaxConfigValues, "{ }")).head_dim, 128);
  for (const char* item : {"{}", "NaN"}) {
    EXPECT_TRUE(refused(holding(kMaxConfigValues + 1, item), "limit of 1000000 values"));
  }
  EXPECT_TRUE(refused(holding(kMaxConfigValues / 4, "[[[[[]]]]]"), "limit of 1000000 values"));
  EXPECT_EQ(main_rope(holding(4, '"' + std::string(kMaxConfigValues, ',') + '"')).head_dim, 128);
}

class ConfigFolder : public testing::Test {
 protected:
  [[nodiscard]] const std::filesystem::path& root() const { return folder_.path(); }
  void write(const std::filesystem::path& name, const std::string& text) const {
    std::filesystem::create_directories((root() / name).parent_path());
    std::ofstream(root() / name) << text;
  }

 private:
  TemporaryDirectory folder_;
};

TEST_F(ConfigFolder, FileFolderAndPipelineAreFound) {
  write("model/config.json", kPlain);
  write("pipeline/transformer/config.json", kPlain);
  for (const char* path : {"model/config.json", "model", "pipeline", "pipeline/model_index.json"}) {
    EXPECT_EQ(read_model(root() / path).ropes.front().head_dim, 64) << path;
  }
}

TEST_F(ConfigFolder, ErrorsNameThePath) {
  const auto reading = [&](const char* name) {
    return [=, this] { return read_model(root() / name); };
  };
  write("other.json", config_of("bert", "\"x\": 1"));
  write("weights", "");
  std::filesystem::resize_file(root() / "weights", std::size_t{1} << 33U);
  EXPECT_TRUE(fails_with(reading("absent"), {"absent: No such file"}, ErrorCode::io_failed));
  EXPECT_TRUE(fails_with(reading("."), {"found no config.json"}, ErrorCode::io_failed));
  EXPECT_TRUE(
      fails_with(reading("other.json"), {"other.json: model type"}, ErrorCode::unsupported));
  EXPECT_TRUE(fails_with(reading("weights"), {"limit of 16 MiB"}, ErrorCode::invalid_argument));
}

// Replaces each value of some rich configs in turn. Any exception but `Error` fails the test.
TEST(ConfigText, AnyValueInAnyFieldGivesAnErrorOrFiniteFrequencies) {
  using nlohmann::json;
  const json configs = json::parse(R"([
    {"model_type": "qwen3_5", "dtype": "float16", "vision_config": {"num_heads": 16},
     "text_config": {"head_dim": 64, "num_attention_heads": 2, "rope_parameters": {
       "rope_type": "yarn", "factor": 4, "rope_theta": 100, "mrope_section": [3, 3, 2],
       "partial_rotary_factor": 0.25, "original_max_position_embeddings": 8, "beta_fast": 8,
       "mscale": 1, "mscale_all_dim": 2}}},
    {"model_type": "gemma4_text", "head_dim": 8, "layer_types": ["full_attention"],
     "per_layer_config": {"0": {"head_dim": 16}}, "rope_scaling": {"type": "dynamic", "factor": 2}},
    {"model_type": "phi3", "hidden_size": 4, "num_attention_heads": 2,
     "original_max_position_embeddings": 4,
     "rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [2]}},
    {"_class_name": "FluxTransformer2DModel", "attention_head_dim": 8, "axes_dims_rope": [4, 4]}
  ])");
  const json values = json::parse(
      R"([null, true, "", 0, 1, -1, 0.5, 1e-320, 1e300, 18446744073709551615, [], [[]], {"a": {}}])");
  int described = 0;
  int rejected = 0;
  for (const json& config : configs) {
    std::vector<json::json_pointer> places;
    const json leaves = config.flatten();
    for (const auto& leaf : leaves.items()) {
      places.emplace_back(leaf.key());
      const json::json_pointer parent = places.back().parent_pointer();
      if (std::find(places.begin(), places.end(), parent) == places.end()) places.push_back(parent);
    }
    for (const json::json_pointer& place : places) {
      for (const json& value : values) {
        json changed = config;
        changed[place] = value;
        ModelDescription model;
        try {
          model = parse_model(changed.dump());
          ++described;
        } catch (const Error&) {
          ++rejected;
        }
        for (const RopeDescription& rope : model.ropes) {
          const PairFrequencies result = pair_frequencies(rope, 1 << 30);
          double sum = result.scale;
          for (const double frequency : result.radians_per_position) sum += frequency;
          EXPECT_TRUE(std::isfinite(sum)) << changed;
        }
      }
    }
  }
  EXPECT_GT(described, 50);
  EXPECT_GT(rejected, 50);
}

}  // namespace
}  // namespace ropejit::test
