#include <fmt/core.h>

#include <fstream>
#include <thread>

#include "cache/files.hpp"
#include "generator/name.hpp"
#include "runtime/cuda/resources.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/fake_gpu.hpp"

namespace ropejit::test {
namespace {

using Loading = FakeGpu;

constexpr int kVariants = 3;  // Of the probe's operation.

TEST_F(Loading, SecondProcessHitsTheCacheWithoutNvrtc) {
  const Statistics cold = run_new_engine();
  EXPECT_EQ(cold.compiles, kVariants);
  EXPECT_EQ(cold.tunings, 1);
  options.nvrtc = {cache.path() / "no-nvrtc"};
  const Statistics warm = run_new_engine();
  EXPECT_EQ(warm.cache_hits, kVariants);
  EXPECT_EQ(warm.compiles + warm.tunings, 0);
}

TEST_F(Loading, AVariantThatCannotBeHadFailsOnlyTheCallsThatNeedIt) {
  run_new_engine();
  for (const auto& path : cache.files(cache::kKernelSuffix)) {
    if (path.string().find("-small-") == std::string::npos) std::filesystem::remove(path);
  }
  options.nvrtc = {cache.path() / "no-nvrtc"};
  Engine engine = new_engine();
  EXPECT_TRUE(Probe().run(engine));
  EXPECT_TRUE(fails_with([&] { Probe(100'000).run(engine); }, {"NVRTC"}, ErrorCode::unavailable));
}

TEST_F(Loading, CacheOfAnotherNvrtcHits) {
  script.nvrtc_version = 12080;
  run_new_engine();
  script.nvrtc_version = 13000;
  EXPECT_EQ(run_new_engine().compiles, 0);
}

TEST_F(Loading, MovedCacheHitsFromTheReadOnlyPath) {
  run_new_engine();
  const TemporaryDirectory moved;
  std::filesystem::rename(cache.path(), moved.path() / "cache");
  options.read_only_caches = {moved.path() / "missing", moved.path() / "cache"};
  options.compile = false;
  EXPECT_EQ(run_new_engine().cache_hits, kVariants);
  EXPECT_FALSE(std::filesystem::exists(cache.path()));
}

TEST_F(Loading, KernelServesLaterMinorVersionsOnly) {
  script.architectures = {80};
  run_new_engine();
  script.architectures = {86};
  EXPECT_EQ(run_new_engine().compiles, 0);
  script.architectures = {90};
  EXPECT_EQ(run_new_engine().compiles, kVariants);
}

TEST_F(Loading, DamagedFilesAreDetectedAndRebuilt) {
  run_new_engine();
  const std::vector<std::function<void(std::string&)>> damages{
      [](std::string& bytes) { bytes.clear(); },
      [](std::string& bytes) { bytes.resize(bytes.size() / 2); },
      [](std::string& bytes) { bytes[bytes.size() - 17] ^= 1; }};
  ASSERT_EQ(cache.files().size(), kVariants + 1);
  for (const auto& damage : damages) {
    for (const auto& path : cache.files()) {
      std::string bytes = cache::read_file(path).value_or("");
      damage(bytes);
      std::ofstream(path, std::ios::binary) << bytes;
    }
    const Statistics repair = run_new_engine();
    EXPECT_EQ(repair.compiles, kVariants);
    EXPECT_EQ(repair.tunings, 1);
    const Statistics after = run_new_engine();
    EXPECT_EQ(after.compiles + after.tunings, 0);
  }
}

TEST_F(Loading, MissWithCompilingOffPrintsTheCommand) {
  options.compile = false;
  EXPECT_TRUE(fails_with(
      [&] { run_new_engine(); },
      {"rope-jit precompile --kernel d2-half-fp32-linear-frequencies.fp64", "--arch sm_90"},
      ErrorCode::not_cached));
}

TEST_F(Loading, HostMemoryThatIsCalledAGpusIsRefused) {
  Probe probe;
  for (const Tensor& tensor : {probe.call.tensors[0].input, probe.call.coefficients.first}) {
    script.unknown_address = tensor.data;
    Engine engine = new_engine();
    for (int attempt = 0; attempt < 2; ++attempt)
      EXPECT_TRUE(fails_with([&] { probe.run(engine); }, {"has device 0", "kHost"}));
  }
  script.reads_host_memory = true;
  Engine engine = new_engine();
  EXPECT_TRUE(probe.run(engine));
}

TEST_F(Loading, UnusableCacheCostsOneWarning) {
  std::ofstream(cache.path() / "file") << "not a directory";
  for (const auto& directory : {cache.path() / "file", std::filesystem::path()}) {
    options.cache_dir = directory;
    testing::internal::CaptureStderr();
    Engine engine = new_engine();
    EXPECT_TRUE(Probe(1).run(engine));
    EXPECT_TRUE(Probe(100).run(engine));
    const std::string messages = testing::internal::GetCapturedStderr();
    EXPECT_EQ(std::count(messages.begin(), messages.end(), '\n'), 1) << messages;
    EXPECT_NE(messages.find("ROPE_JIT_CACHE_DIR"), std::string::npos);
    EXPECT_EQ(engine.statistics().compiles, kVariants);
  }
  EXPECT_EQ(cache::read_file(cache.path() / "file"), "not a directory");
}

TEST_F(Loading, NvrtcNewerThanTheDriverIsNamedWithTheRemedy) {
  script.driver_version = 12040;
  EXPECT_TRUE(fails_with([&] { run_new_engine(); },
                         {"CUDA 12.4", "NVRTC 13.0", "Update the driver", "ROPE_JIT_NVRTC"},
                         ErrorCode::unavailable));
  EXPECT_TRUE(cache.files().empty());
}

TEST_F(Loading, ImageThatTheDriverRefusesIsAMiss) {
  run_new_engine();
  script.driver_version = script.nvrtc_version = 12040;
  EXPECT_EQ(run_new_engine().compiles, kVariants);
  EXPECT_EQ(run_new_engine().compiles, 0);
}

TEST_F(Loading, Fp8CompilesForSm89WithNvrtc12Point0) {
  script.nvrtc_version = 12000;
  const Spec spec = parse_spec("d128-half-bf16_to_e4m3-linear-cos_sin.fp32-w8-h1");
  const cache::KernelEntry entry = new_engine().builder().compile(spec, 89);
  EXPECT_EQ(entry.arch, "sm_89");
  EXPECT_EQ(entry.kind, "cubin");
}

TEST_F(Loading, WhatIsMissingIsNamedWithTheRemedy) {
  const auto unavailable = [&](std::initializer_list<std::string_view> words) {
    return fails_with([&] { run_new_engine(); }, words, ErrorCode::unavailable);
  };
  options.nvrtc = {cache.path()};
  EXPECT_TRUE(unavailable({"NVRTC 12 or 13", cache.path().string(), "pip install"}));
  script.architectures = {};
  EXPECT_TRUE(unavailable({"no usable GPU", "CUDA_VISIBLE_DEVICES"}));
  script.driver_version = 11080;
  EXPECT_TRUE(unavailable({"CUDA 11.8", "525"}));
  Engine engine(options, cache.path() / "libcuda.so.1");
  EXPECT_TRUE(fails_with([&] { Probe().run(engine); }, {"no NVIDIA driver", "525"},
                         ErrorCode::unavailable));
}

TEST_F(Loading, LaunchGoesToTheTensorsDeviceAndLeavesTheCurrentOne) {
  script.architectures = {90, 80};
  std::vector<fake_cuda::LaunchRecord> launches;
  script.on_launch = [&](const auto& launch) { launches.push_back(launch); };
  Engine engine = new_engine();
  const Driver& driver = engine.gpu_side().driver;
  const CurrentGpu current(driver, driver.gpu(0));
  EXPECT_TRUE(Probe(1, 1).run(engine));
  EXPECT_EQ(fake_cuda::current_device(), 0);
  ASSERT_FALSE(launches.empty());
  for (const auto& launch : launches) {
    EXPECT_EQ(launch.device, 1);
    EXPECT_FALSE(launch.dependent) << "sm_80 has no dependent launch";
  }
  Probe astray(1, 1);
  astray.call.coefficients.first.device = 0;
  EXPECT_TRUE(fails_with([&] { astray.run(engine); }, {"frequencies is on device 0", "device 1"}));
  EXPECT_TRUE(fails_with([&] { Probe(1, 2).run(engine); }, {"device 2", "2 GPU"}));
}

TEST_F(Loading, NewThreadWithNoContextCanLaunch) {
  Engine engine = new_engine();
  EXPECT_TRUE(Probe().run(engine));
  std::thread([&] {
    EXPECT_TRUE(Probe().run(engine));
    EXPECT_EQ(fake_cuda::current_device(), -1);
  }).join();
}

TEST_F(Loading, ForkAfterALaunchIsAClearError) {
  Engine engine = new_engine();
  EXPECT_TRUE(Probe().run(engine));
  EXPECT_TRUE(succeeded(spawn([&] {
    return static_cast<bool>(fails_with([&] { Probe().run(engine); }, {"forked", "spawn"},
                                        ErrorCode::unavailable)) &&
           Probe(1, kHost).run(engine);
  })));
}

TEST_F(Loading, CheckReportsDeviceIndicesThatMiss) {
  options.check = true;
  Engine engine = new_engine();
  std::array<std::int32_t, 3> ids{9, 0, 2};
  std::array<float, 2> angles{1.0F, 1.0F};
  for (const int device : {0, kHost}) {
    Probe probe(2, device);
    probe.call.coefficients = angle_table({angles.data(), DType::fp32, {2, 1}, {}, device});
    probe.call.positions = Ids{{&ids[1], DType::int32, {2}, {-1}, device}};
    EXPECT_TRUE(fails_with([&] { probe.run(engine); }, {"token 1", "position 9", "2 rows"}));
    probe.call.positions = Ids{{&ids[1], DType::int32, {2}, {0}, device}};
    EXPECT_TRUE(probe.run(engine));
  }
}

TEST_F(Loading, LogTellsOfCompilesHitsTuningsAndNarrowAccess) {
  options.log = true;
  testing::internal::CaptureStderr();
  run_new_engine();
  run_new_engine();
  const std::string log = testing::internal::GetCapturedStderr();
  for (const char* start :
       {"compiled: d2-", "tuned: d2-", "cache hit: d2-", "narrow access in d2-"}) {
    EXPECT_NE(log.find(fmt::format("rope-jit: {}", start)), std::string::npos) << log;
  }
}

}  // namespace
}  // namespace ropejit::test
