#include "tests/fake_cuda/executor.hpp"

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <memory>
#include <span>
#include <vector>

namespace fake_cuda {
namespace {

constexpr std::size_t kStackBytes = 96 << 10;
constexpr unsigned kWarp = 32;

enum class State { ready, at_shuffle, at_barrier, done };

struct Fiber {
  ExecutorThread thread{};
  State state = State::ready;
  float value = 0.0F;
  unsigned source = 0;
  int step = 0;
  ucontext_t context{};
};

/// Switches stacks, and tells ASan. With `returns` false, the current stack is never resumed.
void switch_context(ucontext_t& from, ucontext_t& to, [[maybe_unused]] std::span<const char> stack,
                    [[maybe_unused]] bool returns) {
#ifdef __SANITIZE_ADDRESS__
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(returns ? &fake_stack : nullptr, stack.data(), stack.size());
#endif
  // ASan's wrapper of swapcontext would wipe the red zones of the parked thread's variables.
  volatile bool resumed = false;
  getcontext(&from);
  if (!resumed) {
    resumed = true;
    setcontext(&to);
  }
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
}

/// Runs the threads of one block as fibers. A warp runs as far as it can before the next one
/// starts, so a missing barrier shows as a read of shared memory that still holds NaN.
class Block {
 public:
  Block(const ExecutorKernel& kernel, void** arguments, unsigned size)
      : kernel_(kernel), arguments_(arguments), fibers_(size) {}

  void run(const ExecutorThread& model) {
    running = this;
    for (unsigned i = 0; i < fibers_.size(); ++i) start(i, model);
    do {
      for (unsigned first = 0; first < fibers_.size(); first += kWarp) run_warp(first);
    } while (pass_barrier());
    running = nullptr;
  }

 private:
  static thread_local Block* running;

  static std::span<char> stack_of(unsigned index) {
    static thread_local std::vector<std::vector<char>> stacks;
    while (stacks.size() <= index) stacks.emplace_back(kStackBytes);
    return stacks[index];
  }

  static void enter() {
    Block& block = *running;
#ifdef __SANITIZE_ADDRESS__
    const void* bottom = nullptr;
    std::size_t size = 0;
    __sanitizer_finish_switch_fiber(nullptr, &bottom, &size);
    block.home_stack_ = {static_cast<const char*>(bottom), size};
#endif
    block.kernel_.run(&block.current_->thread, block.arguments_);
    block.park(State::done);
  }

  void park(State state) {
    current_->state = state;
    switch_context(current_->context, home_, home_stack_, state != State::done);
  }

  void start(unsigned index, const ExecutorThread& model) {
    Fiber& fiber = fibers_[index];
    fiber.thread = model;
    fiber.thread.thread = index;
    fiber.thread.barrier = [] { running->park(State::at_barrier); };
    fiber.thread.shuffle = [](float value, unsigned source, int step) {
      Fiber& self = *running->current_;
      self.value = value;
      self.source = source;
      self.step = step;
      running->park(State::at_shuffle);
      return self.value;
    };
    fiber.state = State::ready;
    const std::span<char> stack = stack_of(index);
    ASAN_UNPOISON_MEMORY_REGION(stack.data(), stack.size());
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = stack.data(), .ss_flags = 0, .ss_size = stack.size()};
    makecontext(&fiber.context, enter, 0);
  }

  static void require(bool agreed, const char* what) {
    if (agreed) return;
    std::fprintf(stderr, "fake CUDA: threads diverged at a %s\n", what);
    std::abort();
  }

  void run_warp(unsigned first) {
    const std::span<Fiber> warp(&fibers_[first], kWarp);
    for (;;) {
      for (unsigned lane = 0; lane < kWarp; ++lane) {
        current_ = &warp[lane];
        if (current_->state == State::ready)
          switch_context(home_, current_->context, stack_of(first + lane), true);
      }
      if (std::none_of(warp.begin(), warp.end(),
                       [](const Fiber& f) { return f.state == State::at_shuffle; }))
        return;
      std::array<float, kWarp> given{};
      std::ranges::transform(warp, given.begin(), &Fiber::value);
      for (Fiber& fiber : warp) {
        require(fiber.state == State::at_shuffle && fiber.step == warp[0].step, "shuffle");
        fiber.value = given.at(fiber.source);
        fiber.state = State::ready;
      }
    }
  }

  bool pass_barrier() {
    const State state = fibers_[0].state;
    for (Fiber& fiber : fibers_) {
      require(fiber.state == state, "barrier");
      fiber.state = State::ready;
    }
    return state == State::at_barrier;
  }

  const ExecutorKernel& kernel_;
  void** arguments_;
  std::vector<Fiber> fibers_;
  Fiber* current_ = nullptr;
  ucontext_t home_{};
  std::span<const char> home_stack_;
};

thread_local Block* Block::running = nullptr;

/// In the words of CUDA's driver.
void fail(const char* message, const char* function) {
  std::fprintf(stderr, "%s: block: [0,0,0] Assertion `%s` failed.\n", function, message);
  std::_Exit(kAssertionStatus);
}

}  // namespace

void execute(const HostKernel& kernel, unsigned blocks, unsigned block_size, unsigned shared_bytes,
             void** arguments) {
  Block block(*kernel.entry, arguments, kernel.cooperative ? block_size : 0);
  for (unsigned index = 0; index < blocks; ++index) {
    std::vector<float> shared(shared_bytes / sizeof(float),
                              std::numeric_limits<float>::quiet_NaN());
    ExecutorThread thread{0, index, block_size, blocks, shared.data(), nullptr, nullptr, fail};
    if (kernel.cooperative) {
      block.run(thread);
    } else {
      for (; thread.thread < block_size; ++thread.thread) kernel.entry->run(&thread, arguments);
    }
  }
}

}  // namespace fake_cuda
