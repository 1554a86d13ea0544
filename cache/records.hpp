#pragma once

#include <string>
#include <string_view>

#include "cache/envelope.hpp"

// The two kinds of file. Each is an envelope whose fields are its struct's members, in order;
// numbers are decimal text.

namespace ropejit::cache {

inline constexpr std::string_view kKernelSuffix = ".ropejit-kernel";
inline constexpr std::string_view kTuningSuffix = ".ropejit-tuning";

/// The key is `source`, `options` and `arch`.
struct KernelEntry {
  static constexpr Format kFormat{"RJKERNEL", 1, 7};

  std::string name;     ///< The spec's canonical name.
  std::string arch;     ///< "sm_90"
  std::string options;  ///< Those that affect code, with spaces between.
  std::string source;
  std::string compiler{};  ///< NVRTC's version, "13.0".
  std::string kind{};      ///< "cubin" or "ptx"
  std::string image{};

  bool operator==(const KernelEntry&) const = default;
};

/// The key is `operation`, `gpu`, `layout` and `size_log2`.
struct TuningRecord {
  static constexpr Format kFormat{"RJTUNING", 2, 8};
  static constexpr Format kFirstFormat{"RJTUNING", 1, 7};  ///< Only read. It has no `lookahead`.

  std::string operation;  ///< The kernel's name without its knobs.
  std::string gpu;        ///< As the driver names it.
  std::string layout;     ///< The layout class.
  int size_log2 = 0;      ///< For calls that move from 2^size_log2 bytes up to twice that.
  std::string kernel{};   ///< The winner's whole name.
  int block_size = 0;
  bool dependent_launch = false;
  int lookahead = 100;

  bool operator==(const TuningRecord&) const = default;
};

template <class Record>
struct Decoded {
  Condition condition;
  Record record{};  ///< Meaningful only when intact.
};

std::string encode(const KernelEntry& entry);
std::string encode(const TuningRecord& record);
Decoded<KernelEntry> decode_kernel(std::string_view bytes);
Decoded<TuningRecord> decode_tuning(std::string_view bytes);

/// A readable stem, the key's digest and the suffix. Only [a-z0-9_.-], whatever the record holds.
std::string file_name(const KernelEntry& entry);
std::string file_name(const TuningRecord& record);

}  // namespace ropejit::cache
