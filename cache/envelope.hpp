#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// The container of every file in a cache. Numbers are little-endian.
//
//   8 bytes    magic, which says what the file holds
//   u32        format version
//   u32        number of fields
//   per field  u32 length, then that many bytes
//   16 bytes   XXH3-128 of all that comes before, high half first
//
// All versions keep this container, so that any release can tell a newer file from a damaged one.

namespace ropejit::cache {

enum class Condition : std::uint8_t {
  intact,
  foreign,  ///< It does not start with the magic.
  damaged,
  newer,  ///< Whole, but written in a format version that this release does not know.
};

struct Format {
  std::string_view magic;
  std::uint32_t version;
  std::uint32_t fields;
};

struct Unsealed {
  Condition condition;
  std::vector<std::string> fields;  ///< Empty unless intact.
};

/// The 16 bytes that end a file which begins with `bytes`.
std::string checksum(std::string_view bytes);

std::string seal(const Format& format, const std::vector<std::string_view>& fields);

/// Safe on any bytes.
Unsealed unseal(const Format& format, std::string_view bytes);

/// 32 hexadecimal digits that depend on every part and on where each one ends.
std::string digest(const std::vector<std::string_view>& parts);

}  // namespace ropejit::cache
