#include "cache/files.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "base/fail.hpp"

namespace ropejit::cache {
namespace {

constexpr off_t kLargestFile = off_t{64} << 20;
constexpr std::size_t kUsualKernelBytes = 64 << 10;

class Descriptor {
 public:
  explicit Descriptor(int descriptor) : descriptor_(descriptor) {}
  ~Descriptor() { close(); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  [[nodiscard]] int get() const { return descriptor_; }

  /// Network file systems may report a failed write only here.
  bool close() { return descriptor_ < 0 || ::close(std::exchange(descriptor_, -1)) == 0; }

 private:
  int descriptor_;
};

/// Nothing, or why the first directory that is missing could not be made.
std::error_code make_private_directories(const std::filesystem::path& directory) {
  std::filesystem::path partial;
  for (const auto& part : directory) {
    partial /= part;
    if (::mkdir(partial.c_str(), 0700) == 0) continue;
    const std::error_code cause(errno, std::generic_category());
    // Some file systems report another error than EEXIST for a directory that exists.
    if (::access(partial.c_str(), F_OK) != 0) return cause;
  }
  return {};
}

bool write_all(int descriptor, std::string_view bytes) {
  // A write past this limit would end the process by SIGXFSZ.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes.size() > limit.rlim_cur) {
    errno = EFBIG;
    return false;
  }
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return false;
    bytes.remove_prefix(static_cast<std::size_t>(written));
  }
  return true;
}

std::filesystem::path temporary_in(const std::filesystem::path& directory) {
  // Process ids repeat between the hosts and containers that share a directory.
  std::random_device random;
  return directory / fmt::format("{:08x}{:08x}{}", random(), random(), kTemporarySuffix);
}

}  // namespace

std::optional<std::string> read_file(const std::filesystem::path& path) {
  // O_NONBLOCK keeps a FIFO under an entry's name from hanging the job.
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (file.get() < 0 || ::fstat(file.get(), &status) != 0) return std::nullopt;
  if (!S_ISREG(status.st_mode) || status.st_size > kLargestFile) return std::nullopt;
  std::string bytes(static_cast<std::size_t>(status.st_size), '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::read(file.get(), bytes.data() + done, bytes.size() - done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return std::nullopt;
    done += static_cast<std::size_t>(count);
  }
  return bytes;
}

std::error_code replace_file(const std::filesystem::path& path, std::string_view bytes,
                             mode_t mode) {
  const auto temporary = temporary_in(path.parent_path());
  Descriptor file(::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  const bool created = file.get() >= 0;
  if (created && write_all(file.get(), bytes) && ::fsync(file.get()) == 0 && file.close() &&
      ::rename(temporary.c_str(), path.c_str()) == 0) {
    return {};
  }
  const std::error_code cause(errno, std::generic_category());
  if (created) ::unlink(temporary.c_str());
  return cause;
}

void publish_file(const std::filesystem::path& path, std::string_view bytes) {
  std::error_code cause = make_private_directories(path.parent_path());
  if (!cause) cause = replace_file(path, bytes, 0644);
  if (!cause) return;
  fail(ErrorCode::io_failed, "cannot write to {}: {}", path.parent_path().string(),
       cause.message());
}

void probe_writing(const std::filesystem::path& directory) {
  const std::filesystem::path probe = temporary_in(directory);
  // Not zeros, which a file system may store as a hole.
  publish_file(probe, std::string(kUsualKernelBytes, 'x'));
  ::unlink(probe.c_str());
}

}  // namespace ropejit::cache
