// Also built with ThreadSanitizer.

#include <latch>
#include <thread>

#include "tests/support/fake_gpu.hpp"

namespace ropejit::test {
namespace {

using Threads = FakeGpu;

TEST_F(Threads, SixteenShareOneColdRuntime) {
  constexpr int kThreads = 16;
  constexpr int kCalls = 48;
  script.architectures = {90, 90};
  Engine engine = new_engine();
  std::latch start(kThreads);
  std::atomic<int> right = 0;
  {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int t = 0; t < kThreads; ++t) {
      threads.emplace_back([&, t] {
        start.arrive_and_wait();
        for (int i = 0; i < kCalls; ++i) {
          Probe probe(1 << (i + t) % 6, t % 2);
          probe.call.pairing = i / 6 % 2 == 0 ? Pairing::half_split : Pairing::interleaved;
          right += probe.run(engine) ? 1 : 0;
        }
      });
    }
  }
  EXPECT_EQ(right, kThreads * kCalls);
  EXPECT_EQ(engine.statistics().launches, kThreads * kCalls);
  EXPECT_EQ(engine.statistics().compiles, 2 * 3) << "three variants of each pairing";
}

TEST_F(Threads, WarmCallsDoNotWaitForAnotherThreadsCompile) {
  Engine engine = new_engine();
  EXPECT_TRUE(Probe().run(engine));
  std::atomic<int> ran_meanwhile = 0;
  script.on_compile = [&] { std::thread([&] { ran_meanwhile += Probe().run(engine); }).join(); };
  Probe cold;
  cold.call.pairing = Pairing::interleaved;
  EXPECT_TRUE(cold.run(engine));
  EXPECT_EQ(ran_meanwhile, 3);
}

TEST_F(Threads, VariantsCompileSideBySideAndLeaveNoThread) {
  const auto count_threads = [] {
    const std::filesystem::directory_iterator tasks("/proc/self/task");
    return std::distance(begin(tasks), end(tasks));
  };
  std::thread([] {}).join();  // ThreadSanitizer starts a thread of its own with the first.
  const auto before = count_threads();
  std::latch all_compiling(3);
  script.on_compile = [&] { all_compiling.arrive_and_wait(); };
  Engine engine = new_engine();
  EXPECT_TRUE(Probe().run(engine));
  // A thread that has been joined may be listed for a moment longer.
  for (int i = 0; i < 1000 && count_threads() > before; ++i) usleep(1000);
  EXPECT_LE(count_threads(), before);
}

}  // namespace
}  // namespace ropejit::test
