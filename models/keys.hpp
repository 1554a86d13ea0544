#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "models/config_text.hpp"

// What a key of a config is about, as far as its name tells. Keys are in lower case.

namespace ropejit::models {

/// The part of a description that a key would set.
enum class Topic : std::uint8_t {
  presence,  // Whether there is a RoPE at all.
  head_dim,
  rotary_dim,
  theta,
  split,
  round_robin,
  pairing,
  scaling,
};

using Words = std::initializer_list<std::string_view>;

/// Whether `key` contains one of `parts`.
bool has_any(std::string_view key, Words parts);
bool is_any(std::string_view key, Words names);

bool is_about_rope(std::string_view key);

/// Whether the key leaves the rotation as it is. Such keys size a table, choose an implementation,
/// or set what the model does itself: positions, layers without RoPE, and a scale of q.
bool is_beside_the_rotation(std::string_view key);

/// Whether the key belongs to another tower than this RoPE's, as vision_rope_theta does among a
/// language model's fields.
bool is_of_another_tower(std::string_view key, std::string_view rope_name);

Topic topic_of(std::string_view key, const Json& value);

/// The same text for any two keys of which one overrides the other.
std::string quantity_of(const std::string& key, const Json& value);

}  // namespace ropejit::models
