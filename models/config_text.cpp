#include "models/config_text.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <cstddef>
#include <fstream>
#include <system_error>

#include <fmt/format.h>

#include "base/fail.hpp"
#include "ropejit/model.hpp"

namespace ropejit::models {
namespace {

using namespace std::string_view_literals;

std::string_view leading_non_finite(std::string_view text) {
  for (const std::string_view word : {"NaN"sv, "Infinity"sv, "-Infinity"sv}) {
    if (text.front() == word.front() && text.starts_with(word)) return word;
  }
  return {};
}

// The length of the string literal that `text` begins with, quotes included.
std::size_t literal_length(std::string_view text) {
  std::size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

// One pass before the parser builds anything: bounds the depth and the number of values, and tags
// NaN and Infinity.
std::string to_strict_json(std::string_view text, std::string_view what) {
  std::string strict;
  strict.reserve(text.size());
  int depth = 0;
  std::size_t values = 1;
  char last = '\0';  // The last character that was no blank.
  while (!text.empty()) {
    const char next = text.front();
    // The parser would take it for the end of the file.
    if (next == '\0') refuse("{} holds a zero byte, as UTF-16 does; save it as UTF-8", what);
    if (std::isspace(static_cast<unsigned char>(next)) == 0) {
      const bool first_item = (last == '[' || last == '{') && next != ']' && next != '}';
      if ((first_item || last == ',') && ++values > kMaxConfigValues) {
        refuse("{} holds more than the limit of {} values", what, kMaxConfigValues);
      }
      last = next;
    }
    if (const std::string_view word = leading_non_finite(text); !word.empty()) {
      strict.append(R"({"__float__":")").append(word).append(R"("})");
      text.remove_prefix(word.size());
      continue;
    }
    if (next == ']' || next == '}') --depth;
    if ((next == '[' || next == '{') && ++depth > kMaxConfigDepth) {
      refuse("{} nests deeper than the limit of {} levels", what, kMaxConfigDepth);
    }
    const std::size_t length = next == '"' ? literal_length(text) : 1;
    strict.append(text.substr(0, length));
    text.remove_prefix(length);
  }
  return strict;
}

std::string shortened(std::string_view text, std::size_t limit) {
  return fmt::format("{}{}", text.substr(0, limit), text.size() > limit ? "..." : "");
}

}  // namespace

std::filesystem::path locate_config(const std::filesystem::path& path) {
  std::error_code unreadable;
  const bool pipeline_index = path.filename() == "model_index.json";
  if (!pipeline_index && !std::filesystem::is_directory(path, unreadable)) return path;
  const std::filesystem::path folder = pipeline_index ? path.parent_path() : path;
  // Wan 2.2 ships two experts of one shape, and Meta's and Mistral's own formats have a
  // params.json.
  for (const char* name :
       {"transformer/config.json", "config.json", "high_noise_model/config.json", "params.json"}) {
    if (std::filesystem::exists(folder / name, unreadable)) return folder / name;
  }
  fail(ErrorCode::io_failed,
       "found no config.json or transformer/config.json for {}; name the file", path.string());
}

std::string read_config(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string bytes;
  std::array<char, 16384> chunk{};
  while (stream && bytes.size() <= kMaxConfigBytes) {
    stream.read(chunk.data(), chunk.size());
    bytes.append(chunk.data(), static_cast<std::size_t>(stream.gcount()));
  }
  if (!stream && !stream.eof()) {
    const std::string cause = std::generic_category().message(errno);
    fail(ErrorCode::io_failed, "cannot read {}: {}; name a local config.json or its folder",
         file.string(), cause);
  }
  return bytes;
}

Json parse_object(std::string_view bytes, std::string_view what) {
  if (bytes.size() > kMaxConfigBytes) {
    refuse("{} is larger than the limit of {} MiB", what, kMaxConfigBytes >> 20U);
  }
  Json json;
  try {
    json = Json::parse(to_strict_json(bytes, what));
  } catch (const Json::exception& error) {
    // The end of the message quotes bytes of the file, which may not be text.
    std::string_view message = error.what();
    message = message.substr(0, message.find("; last read")).substr(message.find(' ') + 1);
    refuse("{} is not valid JSON in UTF-8: {}", what, shortened(message, 200));
  }
  if (!json.is_object()) refuse("{} is {}, but must be a JSON object", what, shown(json));
  return json;
}

std::string shown(const Json& value) {
  const auto tag = value.find("__float__");
  const Json& plain = tag == value.end() ? value : *tag;
  return shortened(plain.dump(-1, ' ', true, Json::error_handler_t::replace), 80);
}

}  // namespace ropejit::models
