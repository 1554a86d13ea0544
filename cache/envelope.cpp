#include "cache/envelope.hpp"

#include <fmt/core.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <optional>

namespace ropejit::cache {
namespace {

constexpr std::size_t kChecksumBytes = sizeof(XXH128_canonical_t);

void append_number(std::string& bytes, std::size_t number) {
  for (int shift = 0; shift < 32; shift += 8) bytes.push_back(static_cast<char>(number >> shift));
}

void append_fields(std::string& bytes, const std::vector<std::string_view>& fields) {
  for (const std::string_view field : fields) {
    append_number(bytes, field.size());
    bytes.append(field);
  }
}

std::optional<std::uint32_t> take_number(std::string_view& bytes) {
  if (bytes.size() < 4) return std::nullopt;
  std::uint32_t number = 0;
  for (int i = 3; i >= 0; --i) number = number << 8 | static_cast<unsigned char>(bytes[i]);
  bytes.remove_prefix(4);
  return number;
}

}  // namespace

std::string checksum(std::string_view bytes) {
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, XXH3_128bits(bytes.data(), bytes.size()));
  return {reinterpret_cast<const char*>(canonical.digest), kChecksumBytes};
}

std::string seal(const Format& format, const std::vector<std::string_view>& fields) {
  std::string bytes(format.magic);
  append_number(bytes, format.version);
  append_number(bytes, fields.size());
  append_fields(bytes, fields);
  return bytes + checksum(bytes);
}

Unsealed unseal(const Format& format, std::string_view bytes) {
  if (!bytes.starts_with(format.magic)) return {Condition::foreign, {}};
  if (bytes.size() < format.magic.size() + kChecksumBytes) return {Condition::damaged, {}};
  std::string_view body = bytes.substr(0, bytes.size() - kChecksumBytes);
  if (checksum(body) != bytes.substr(body.size())) return {Condition::damaged, {}};

  body.remove_prefix(format.magic.size());
  const auto version = take_number(body);
  if (version > format.version) return {Condition::newer, {}};
  if (version != format.version || take_number(body) != format.fields)
    return {Condition::damaged, {}};
  Unsealed result{Condition::intact, {}};
  for (std::uint32_t i = 0; i < format.fields; ++i) {
    const auto length = take_number(body);
    if (!length || *length > body.size()) return {Condition::damaged, {}};
    result.fields.emplace_back(body.substr(0, *length));
    body.remove_prefix(*length);
  }
  return body.empty() ? result : Unsealed{Condition::damaged, {}};
}

std::string digest(const std::vector<std::string_view>& parts) {
  std::string bytes;
  append_fields(bytes, parts);
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace ropejit::cache
