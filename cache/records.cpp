#include "cache/records.hpp"

#include <fmt/core.h>

#include "base/text.hpp"

namespace ropejit::cache {
namespace {

// With the other parts, a name stays below the 255 bytes that file systems allow.
constexpr std::size_t kLongestStem = 150;
constexpr std::size_t kLongestTag = 32;

std::string safe_text(std::string_view text, std::size_t longest) {
  std::string safe = lowercase(std::string(text.substr(0, longest)));
  for (char& c : safe) {
    const bool plain = (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '-' || c == '.';
    if (!plain) c = '_';
  }
  return safe;
}

}  // namespace

std::string encode(const KernelEntry& entry) {
  return seal(KernelEntry::kFormat, {entry.name, entry.arch, entry.options, entry.source,
                                     entry.compiler, entry.kind, entry.image});
}

std::string encode(const TuningRecord& record) {
  const std::string size = std::to_string(record.size_log2);
  const std::string block_size = std::to_string(record.block_size);
  const std::string lookahead = std::to_string(record.lookahead);
  return seal(TuningRecord::kFormat,
              {record.operation, record.gpu, record.layout, size, record.kernel, block_size,
               record.dependent_launch ? "1" : "0", lookahead});
}

Decoded<KernelEntry> decode_kernel(std::string_view bytes) {
  const auto [condition, f] = unseal(KernelEntry::kFormat, bytes);
  if (condition != Condition::intact) return {condition};
  if ((f[5] != "cubin" && f[5] != "ptx") || f[6].empty()) return {Condition::damaged};
  return {condition, {f[0], f[1], f[2], f[3], f[4], f[5], f[6]}};
}

Decoded<TuningRecord> decode_tuning(std::string_view bytes) {
  auto opened = unseal(TuningRecord::kFirstFormat, bytes);
  if (opened.condition == Condition::newer) opened = unseal(TuningRecord::kFormat, bytes);
  const auto& [condition, f] = opened;
  if (condition != Condition::intact) return {condition};
  const auto size_log2 = parse_integer<int>(f[3]);
  const auto block_size = parse_integer<int>(f[5]);
  const auto lookahead = f.size() > 7 ? parse_integer<int>(f[7]) : TuningRecord{}.lookahead;
  if (!size_log2 || !block_size || !lookahead || (f[6] != "0" && f[6] != "1"))
    return {Condition::damaged};
  return {condition, {f[0], f[1], f[2], *size_log2, f[4], *block_size, f[6] == "1", *lookahead}};
}

std::string file_name(const KernelEntry& entry) {
  return fmt::format("{}-{}-{}{}", safe_text(entry.name, kLongestStem),
                     safe_text(entry.arch, kLongestTag),
                     digest({entry.source, entry.options, entry.arch}), kKernelSuffix);
}

std::string file_name(const TuningRecord& record) {
  const std::string size = std::to_string(record.size_log2);
  return fmt::format("{}-{}-{}-{}{}", safe_text(record.operation, kLongestStem),
                     safe_text(record.layout, kLongestTag), size,
                     digest({record.operation, record.gpu, record.layout, size}), kTuningSuffix);
}

}  // namespace ropejit::cache
