#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace ropejit {

inline constexpr int kOldestArch = 75;
/// Beyond this, a number is a mistake and no architecture.
inline constexpr int kLargestArch = 999;

struct Compiled {
  std::string cubin;  ///< Empty for an architecture that is newer than this NVRTC.
  std::string ptx;
  std::string log;
};

/// NVRTC 12 or 13, opened at run time and never closed. It needs no driver and no GPU.
class Nvrtc {
 public:
  /// `places` are libraries or directories; where empty, the usual places are searched. Versions
  /// whose code a driver for CUDA `driver_major` can load come first. Throws `Error` with the
  /// remedy.
  explicit Nvrtc(const std::vector<std::filesystem::path>& places, int driver_major = 13);
  ~Nvrtc();
  Nvrtc(const Nvrtc&) = delete;
  Nvrtc& operator=(const Nvrtc&) = delete;

  /// `arch` is 90 for sm_90. With `report`, the log has the assembler's count of registers and
  /// spills. Any number of threads may call this at once.
  [[nodiscard]] Compiled compile(const std::string& source, int arch, bool report = false) const;

  [[nodiscard]] std::string version_text() const;
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const std::vector<int>& architectures() const { return architectures_; }

 private:
  struct Functions;

  std::unique_ptr<Functions> functions_;
  std::filesystem::path path_;
  int major_ = 0, minor_ = 0;
  std::vector<int> architectures_;
};

}  // namespace ropejit
