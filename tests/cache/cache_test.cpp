#include "cache/cache.hpp"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include "cache/files.hpp"
#include "tests/support/temporary_directory.hpp"

namespace ropejit::cache {
namespace {

namespace fs = std::filesystem;

class DiskCache : public testing::Test {
 protected:
  test::TemporaryDirectory directory;
  Cache cache{directory.path() / "a" / "b", {}};
  const KernelEntry entry{"d2-half-fp32-linear-cos_sin.fp32-w1-h1",
                          "sm_90",
                          "--fmad=false",
                          "source",
                          "13.0",
                          "cubin",
                          std::string("\x7f\0image", 7)};
  const TuningRecord record{"d2-half-fp32-linear-cos_sin.fp32-w1",
                            "NVIDIA H100 80GB HBM3",
                            "bshd-8_heads",
                            24,
                            entry.name,
                            256,
                            true};
};

TEST_F(DiskCache, KeyIsSourceOptionsAndArchitecture) {
  cache.store(entry);
  EXPECT_EQ(cache.find(KernelEntry{entry.name, entry.arch, entry.options, entry.source}), entry);
  for (std::string KernelEntry::*field :
       {&KernelEntry::source, &KernelEntry::options, &KernelEntry::arch}) {
    KernelEntry other = entry;
    other.*field += "0";
    EXPECT_FALSE(cache.find(other));
  }
  EXPECT_NE(digest({"ab", "c"}), digest({"a", "bc"}));
}

TEST_F(DiskCache, TuningBelongsToOneGpuLayoutAndSize) {
  cache.store(record);
  EXPECT_EQ(cache.find(TuningRecord{record.operation, record.gpu, record.layout, 24}), record);
  EXPECT_FALSE(cache.find(TuningRecord{record.operation, "NVIDIA H200", record.layout, 24}));
  EXPECT_FALSE(cache.find(TuningRecord{record.operation, record.gpu, "bhsd-8_heads", 24}));
  EXPECT_FALSE(cache.find(TuningRecord{record.operation, record.gpu, record.layout, 25}));
}

TEST_F(DiskCache, NewDirectoriesArePrivate) {
  cache.store(entry);
  EXPECT_EQ(fs::status(cache.directory()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(cache.directory().parent_path()).permissions(), fs::perms::owner_all);
}

TEST_F(DiskCache, EveryFlippedBitAndEveryTruncationIsNoticed) {
  const std::string whole = encode(entry);
  for (std::size_t bit = 0; bit < 8 * whole.size(); ++bit) {
    std::string bytes = whole;
    bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ 1 << bit % 8);
    ASSERT_EQ(decode_kernel(bytes).condition, bit < 64 ? Condition::foreign : Condition::damaged);
    ASSERT_NE(decode_kernel(whole.substr(0, bit / 8)).condition, Condition::intact);
  }
}

TEST_F(DiskCache, LaterFormatIsToldFromDamage) {
  EXPECT_EQ(decode_kernel(seal({"RJKERNEL", 2, 1}, {"anything"})).condition, Condition::newer);
  EXPECT_EQ(decode_kernel(seal({"RJKERNEL", 1, 1}, {"anything"})).condition, Condition::damaged);
  EXPECT_EQ(decode_tuning(encode(entry)).condition, Condition::foreign);
}

TEST_F(DiskCache, WhatIsNotTheEntryUnderItsNameIsAMiss) {
  KernelEntry other = entry;
  other.source = "another kernel";
  const fs::path path = cache.directory() / file_name(entry);
  publish_file(path, encode(other));
  EXPECT_FALSE(cache.find(entry));
  fs::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_FALSE(cache.find(entry));
  cache.store(entry);
  EXPECT_EQ(cache.find(entry), entry);
}

TEST_F(DiskCache, NoTextOfARecordReachesAPath) {
  const std::string hostile = "../../\n/" + std::string(500, 'X');
  for (const std::string& name : {file_name(KernelEntry{hostile, hostile, hostile, hostile}),
                                  file_name(TuningRecord{hostile, hostile, hostile, -1})}) {
    EXPECT_EQ(name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.-"), std::string::npos);
    EXPECT_LE(name.size(), 255);
  }
}

// These files were written by the first release. Never regenerate them; add those of a new version.
TEST_F(DiskCache, FilesOfFormatVersion1StillOpen) {
  const Cache released({}, {fs::path(FORMATS_DIR) / "v1"});
  EXPECT_EQ(released.find(entry), entry);
  EXPECT_EQ(released.find(record), record);
}

TEST_F(DiskCache, TuningFormatVersion2HoldsTheLookahead) {
  EXPECT_EQ(encode(record)[8], 2);
  TuningRecord further = record;
  further.lookahead = 200;
  EXPECT_EQ(decode_tuning(encode(further)).record, further);
  EXPECT_EQ(Cache({}, {fs::path(FORMATS_DIR) / "v2"}).find(record), further);
}

}  // namespace
}  // namespace ropejit::cache
