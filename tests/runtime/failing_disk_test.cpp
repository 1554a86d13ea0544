// The linker sends the cache's system calls through the wrappers here.

#include <sys/resource.h>

#include <cerrno>
#include <string>

#include "cache/files.hpp"
#include "tests/support/fake_gpu.hpp"

namespace {

struct DiskFault {
  std::string call;
  int error = 0;
  int hits = 0;
} disk_fault;

bool strikes(const char* call) {
  if (disk_fault.call != call) return false;
  ++disk_fault.hits;
  errno = disk_fault.error;
  return true;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
ssize_t __real_write(int, const void*, size_t);
ssize_t __real_read(int, void*, size_t);
int __real_fsync(int);
int __real_close(int);
int __real_rename(const char*, const char*);

// A disk fills up in the middle of a file.
ssize_t __wrap_write(int file, const void* bytes, size_t count) {
  if (disk_fault.call == "write" && lseek(file, 0, SEEK_CUR) == 0)
    return __real_write(file, bytes, count / 2);
  return strikes("write") ? -1 : __real_write(file, bytes, count);
}
ssize_t __wrap_read(int file, void* bytes, size_t count) {
  return strikes("read") ? -1 : __real_read(file, bytes, count);
}
int __wrap_fsync(int file) { return strikes("fsync") ? -1 : __real_fsync(file); }
int __wrap_rename(const char* from, const char* to) {
  return strikes("rename") ? -1 : __real_rename(from, to);
}
int __wrap_close(int file) {
  const int result = __real_close(file);
  return strikes("close") ? -1 : result;
}
}
// NOLINTEND(readability-identifier-naming)

namespace ropejit::test {
namespace {

class FailingDisk : public FakeGpu {
 protected:
  ~FailingDisk() override { disk_fault = {}; }
};

TEST_F(FailingDisk, CallSucceedsFromMemoryAndNothingPartialIsLeft) {
  const std::vector<DiskFault> faults{{"write", ENOSPC},  {"fsync", EIO},     {"close", EDQUOT},
                                      {"rename", ENOSPC}, {"rename", ENOENT}, {"rename", ESTALE},
                                      {"rename", EBUSY},  {"write", EROFS}};
  for (const DiskFault& fault : faults) {
    SCOPED_TRACE(fault.call);
    testing::internal::CaptureStderr();
    disk_fault = fault;
    run_new_engine();
    EXPECT_GE(std::exchange(disk_fault, {}).hits, 2) << "the kernel and the tuning record";
    const std::string messages = testing::internal::GetCapturedStderr();
    EXPECT_EQ(std::count(messages.begin(), messages.end(), '\n'), 1) << messages;
    EXPECT_NE(messages.find(std::generic_category().message(fault.error)), std::string::npos);
    EXPECT_TRUE(cache.files().empty());
  }
}

TEST_F(FailingDisk, FullCacheThatCannotBeWrittenStillHits) {
  run_new_engine();
  disk_fault = {"write", EROFS};
  EXPECT_EQ(run_new_engine().cache_hits, 3);
  EXPECT_EQ(disk_fault.hits, 0);
}

TEST_F(FailingDisk, FileSizeLimitDoesNotEndTheProcess) {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{1000, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  EXPECT_THROW(cache::publish_file(cache.path() / "file", std::string(1001, 'x')), Error);
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_TRUE(cache.files().empty());
}

TEST_F(FailingDisk, StaleReadIsAMiss) {
  run_new_engine();
  disk_fault = {"read", ESTALE};
  EXPECT_EQ(run_new_engine().compiles, 3);
}

}  // namespace
}  // namespace ropejit::test
