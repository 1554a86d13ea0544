#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

// From a path to bytes, and from bytes to JSON, as Python writes it.

namespace ropejit::models {

using Json = nlohmann::json;

/// `path` itself, or the config that a model's or a pipeline's folder holds.
std::filesystem::path locate_config(const std::filesystem::path& path);

/// The file's bytes. Reading stops soon after `kMaxConfigBytes`, where `parse_object` refuses them.
std::string read_config(const std::filesystem::path& file);

/// The JSON object in `bytes`, which messages call `what`. Python's NaN and Infinity become
/// {"__float__": name}, as transformers writes them, so they matter only where a number is needed.
Json parse_object(std::string_view bytes, std::string_view what);

/// `value` for a message: printable, on one line, and short.
std::string shown(const Json& value);

}  // namespace ropejit::models
