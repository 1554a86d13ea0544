#include "models/keys.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace ropejit::models {
namespace {

// Whether one of the words between the key's underscores is among `words`.
bool has_word(std::string_view key, Words words) {
  const std::string padded = fmt::format("_{}_", key);
  return std::ranges::any_of(
      words, [&](std::string_view word) { return has_any(padded, {fmt::format("_{}_", word)}); });
}

bool is_head_size(std::string_view key) {
  return is_any(key, {"kv_channels", "d_head", "dim_head", "head_size", "attention_head_size",
                      "head_dim", "attention_head_dim", "swa_head_dim", "global_head_dim"});
}

}  // namespace

bool has_any(std::string_view key, Words parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return key.find(part) != std::string_view::npos; });
}

bool is_any(std::string_view key, Words names) {
  return std::ranges::find(names, key) != names.end();
}

bool is_beside_the_rotation(std::string_view key) {
  const bool table_size = has_word(key, {"max"}) && !has_word(key, {"original", "trained"}) &&
                          has_word(key, {"len", "length", "pos", "size", "seqlen"});
  return table_size ||
         has_word(key, {"fuse", "fused", "fusion", "kernel", "impl", "implementation", "backend",
                        "flash", "triton", "liger", "precision", "fp32", "dtype", "cache", "cached",
                        "no_rope", "nope_layer", "ignore_keys"}) ||
         is_any(key, {"axes_lens", "use_rope_layers", "llama_4_scaling_beta", "finetuned"});
}

bool is_of_another_tower(std::string_view key, std::string_view rope_name) {
  const std::string_view owner = key.substr(0, key.find('_'));
  return !rope_name.starts_with(owner) &&
         is_any(owner, {"vision", "visual", "vit", "mm", "audio", "speech", "depformer"});
}

bool is_about_rope(std::string_view key) {
  return (has_any(key, {"rope"}) && !has_any(key, {"proper", "europe"})) ||
         has_any(key, {"rotary", "yarn", "theta", "axes", "ntk", "neox"});
}

Topic topic_of(std::string_view key, const Json& value) {
  if (key.starts_with("use_ro") ||
      is_any(key, {"rotary", "use_mem_rope", "alibi", "use_alibi", "position_embedding_type",
                   "position_embeddings_type"})) {
    return Topic::presence;
  }
  if (is_head_size(key)) return Topic::head_dim;
  if (has_any(key, {"theta", "base", "alpha", "rope_ratio"})) return Topic::theta;
  if (key == "mrope_interleaved") return Topic::round_robin;
  if (has_any(key, {"interleav", "neox", "traditional"})) return Topic::pairing;
  if (has_any(key, {"mrope", "axes", "section"}) || (has_any(key, {"_dim"}) && value.is_array())) {
    return Topic::split;
  }
  if (has_any(key, {"partial", "pct", "percent", "fraction", "_dim"})) return Topic::rotary_dim;
  return Topic::scaling;
}

std::string quantity_of(const std::string& key, const Json& value) {
  if (const Topic topic = topic_of(key, value); topic != Topic::scaling) {
    return std::to_string(static_cast<int>(topic));
  }
  if (has_any(key, {"mscale"})) return "attention_factor";
  if (key == "original_max_position_embeddings") return "max_position_embeddings";
  return key == "type" ? "rope_type" : key;
}

}  // namespace ropejit::models
