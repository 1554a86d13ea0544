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
  EXPECT_EQ(engine.statistics().compiles, 2);
}

TEST_F(Threads, WarmCallsDoNotWaitForAnotherThreadsCompile) {
  Engine engine = new_engine();
  EXPECT_TRUE(Probe().run(engine));
  bool ran_meanwhile = false;
  script.on_compile = [&] { std::thread([&] { ran_meanwhile = Probe().run(engine); }).join(); };
  Probe cold;
  cold.call.pairing = Pairing::interleaved;
  EXPECT_TRUE(cold.run(engine));
  EXPECT_TRUE(ran_meanwhile);
}

}  // namespace
}  // namespace ropejit::test
