#include "tests/support/expect_error.hpp"
#include "tests/support/fake_gpu.hpp"

namespace ropejit::test {
namespace {

/// A token of eight channels, under a table of four columns that may be pairs or channels.
class Columns : public FakeGpu {
 protected:
  Columns() { options.tune = false; }

  /// Whether the call waited for the GPU.
  bool waits(Engine& engine, std::array<float, 4> angles, Stream stream = nullptr) {
    const Tensor x{values_.data(), DType::fp32, {1, 1, 8}};
    const Call call{.tensors = {{x, x}},
                    .coefficients = angle_table({angles.data(), DType::fp32, {1, 4}}),
                    .rotary_dim = rotary_dim};
    const int before = tally.synchronisations;
    engine.run(resolve(call), stream);
    return tally.synchronisations != before;
  }

  std::int64_t rotary_dim = 0;

 private:
  std::array<float, 8> values_{};
};

TEST_F(Columns, AreLookedAtUntilTheyShowTheReadingToBeRight) {
  Engine engine = new_engine();
  EXPECT_TRUE(waits(engine, {0, 0, 0, 0}));
  for (const std::array<float, 4> twice : {std::array{1.F, 2.F, 1.F, 2.F}, {1.F, 1.F, 2.F, 2.F}})
    EXPECT_TRUE(fails_with([&] { waits(engine, twice); }, {"rotary_dim=4", "rotary_dim=8"}));
  EXPECT_TRUE(waits(engine, {1, 2, 3, 4}));
  EXPECT_FALSE(waits(engine, {1, 2, 3, 4}));
}

TEST_F(Columns, ThatShowNothingAreLookedAtOnlySoOften) {
  script.execute = false;
  Engine engine = new_engine();
  int looks = 0;
  for (int call = 0; call < 9000; ++call) looks += waits(engine, {0, 0, 0, 0}) ? 1 : 0;
  EXPECT_EQ(looks, 17);
}

TEST_F(Columns, AreNotLookedAtInACaptureOrBesideARotaryDim) {
  Engine engine = new_engine();
  rotary_dim = 8;
  EXPECT_FALSE(waits(engine, {1, 2, 1, 2}));
  rotary_dim = 0;
  const CurrentGpu current(engine.gpu_side().driver, engine.gpu_side().driver.gpu(0));
  const WorkStream stream(engine.gpu_side().driver);
  EXPECT_TRUE(survives_capture(stream, [&] {
    EXPECT_FALSE(waits(engine, {1, 2, 1, 2}, stream.get()));
  }));
  EXPECT_TRUE(fails_with([&] { waits(engine, {1, 2, 1, 2}); }, {"repeat"}));
}

}  // namespace
}  // namespace ropejit::test
