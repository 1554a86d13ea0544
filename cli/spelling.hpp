#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.hpp"
#include "base/nearest.hpp"

// Values as people type them. Each reader takes the option's name for its `UsageError`.

namespace ropejit::cli {

std::int64_t read_integer(std::string_view option, std::string_view text, std::int64_t least,
                          std::int64_t most);
double read_real(std::string_view option, std::string_view text);

/// The index of `text` among `names`, whatever its case and hyphens.
std::size_t read_index(std::string_view option, std::string_view text,
                       std::span<const std::string_view> names);

template <class Enum>
Enum read_choice(std::string_view option, std::string_view text,
                 std::span<const std::string_view> names) {
  return static_cast<Enum>(read_index(option, text, names));
}

/// bf16, bfloat16, BF16, torch.bfloat16
DType read_dtype(std::string_view option, std::string_view text, DTypeSet allowed);

/// 90 for sm_90, 90, 9.0, sm_90a or compute_90.
int read_arch(std::string_view option, std::string_view text);

/// 500M, 1.5GB, 2GiB
std::int64_t read_bytes(std::string_view option, std::string_view text);

/// 90s, 5m, 12h, 30d, 2w. A bare number counts `bare_unit` seconds, or is refused where that is 0.
double read_seconds(std::string_view option, std::string_view text, double bare_unit);

/// The same, but a unit is required. "M" is refused, since it may mean months.
double read_age(std::string_view option, std::string_view text);

/// "14.2 kB"
std::string bytes_text(std::int64_t bytes);

/// "1 kernel", "2 kernels"
std::string counted(std::size_t count, std::string_view noun);

}  // namespace ropejit::cli
