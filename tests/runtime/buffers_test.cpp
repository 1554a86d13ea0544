#include "runtime/buffers.hpp"

#include <cstring>

#include "measure/sample.hpp"
#include "runtime/tune/rehearsal.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/fake_gpu.hpp"
#include "tests/support/random_workload.hpp"

namespace ropejit::test {
namespace {

class Buffers : public FakeGpu {
 protected:
  static void for_random_forwards(const std::function<void(const Sample&)>& check) {
    for (std::uint32_t seed = 0; seed < 40; ++seed) {
      SCOPED_TRACE(seed);
      const Workload workload = RandomWorkload(seed).workload;
      if (!workload.operation.backward) check(Sample(workload));
    }
  }
};

template <class Struct>
bool points_into(Struct object, const Sample& sample) {
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&object);  // It may hold most of an old pointer.
#endif
  for (std::size_t at = 0; at + sizeof(void*) <= sizeof object; at += sizeof(void*)) {
    const void* word = nullptr;
    std::memcpy(&word, reinterpret_cast<const char*>(&object) + at, sizeof word);
    for (const Buffer& buffer : sample.buffers) {
      if (buffer.holds(word)) return true;
    }
  }
  return false;
}

TEST_F(Buffers, EachOneOfACallIsValidated) {
  for_random_forwards([](const Sample& sample) {
    Invocation changed = sample.invocation;
    for_each_buffer(changed.call, changed.gradients, [&](Tensor& tensor) {
      const DType dtype = std::exchange(tensor.dtype, static_cast<DType>(99));
      EXPECT_TRUE(
          fails_with([&] { resolve(changed.call); }, {"unknown dtype"}, ErrorCode::invalid_type));
      tensor.dtype = dtype;
    });
  });
}

TEST_F(Buffers, NoneOfTheCallersReachesATuningTrial) {
  Engine engine = new_engine();
  const Driver& driver = engine.gpu_side().driver;
  const CurrentGpu current(driver, driver.gpu(0));
  const WorkStream stream(driver);
  for_random_forwards([&](const Sample& sample) {
    const Problem problem = sample.invocation.problem();
    ASSERT_TRUE(points_into(problem.tasks[0], sample));
    const Rehearsal rehearsal(stream, problem, MemoryOrder::bshd);
    const Problem& trial = rehearsal.at(0);
    for (const Task& task : trial.tasks) EXPECT_FALSE(points_into(task, sample));
    EXPECT_FALSE(points_into(trial.table, sample));
    for (const IndexView& index : {trial.placement.indices, trial.placement.offsets, trial.slots})
      EXPECT_FALSE(points_into(index, sample));
  });
}

}  // namespace
}  // namespace ropejit::test
