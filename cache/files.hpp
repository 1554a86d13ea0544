#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace ropejit::cache {

/// The suffix of a file that is being written, or whose writer was killed.
inline constexpr std::string_view kTemporarySuffix = ".ropejit-tmp";

/// Nothing unless `path` is a readable regular file of a size that a cache could have written.
std::optional<std::string> read_file(const std::filesystem::path& path);

/// Makes `bytes` appear at `path` whole or not at all, with no lock: a unique temporary file is
/// written, synced and renamed. The umask applies to `mode`. A failure leaves nothing behind.
[[nodiscard]] std::error_code replace_file(const std::filesystem::path& path,
                                           std::string_view bytes, mode_t mode);

/// The same for a cache. Missing directories are created, private to the user since they hold code.
/// Throws `Error`.
void publish_file(const std::filesystem::path& path, std::string_view bytes);

/// Writes a temporary file of a kernel's size into `directory`, and removes it. Throws the `Error`
/// that `publish_file` would.
void probe_writing(const std::filesystem::path& directory);

}  // namespace ropejit::cache
