#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <deque>
#include <string>
#include <thread>
#include <vector>

#include "ropejit/ropejit.h"
#include "tests/support/expect_error.hpp"
#include "tests/support/fake_gpu.hpp"

namespace ropejit::test {
namespace {

template <class Member>
RopejitValue c_value(std::int32_t kind, Member RopejitValue::*member, Member given) {
  RopejitValue value{};
  value.kind = kind;
  value.*member = given;
  return value;
}

RopejitValue c_integer(std::int64_t number) {
  return c_value(ROPEJIT_INTEGER, &RopejitValue::integer, number);
}

RopejitValue c_text(const char* text) { return c_value(ROPEJIT_TEXT, &RopejitValue::text, text); }

RopejitValue c_tensor(const DLTensor* tensor) {
  return c_value(ROPEJIT_TENSOR, &RopejitValue::tensor, tensor);
}

RopejitValue c_list(const RopejitValue* items, std::size_t length) {
  RopejitValue value = c_value(ROPEJIT_LIST, &RopejitValue::items, items);
  value.length = length;
  return value;
}

/// One token of one pair, (3, 4), at position 1 with a frequency of 1.
class CInterface : public FakeGpu {
 protected:
  CInterface() {
    ::setenv("ROPE_JIT_NVRTC", FAKE_CUDA_LIBRARY, 1);
    EXPECT_EQ(ropejit_create(cache.path().c_str(), &runtime), ROPEJIT_OK);
    ::unsetenv("ROPE_JIT_NVRTC");
    frequencies.dtype.bits = 64;
    set("frequencies", c_tensor(&frequencies));
    set("offset", c_integer(1));
  }
  ~CInterface() override { ropejit_destroy(runtime); }

  DLTensor view(void* data, const std::vector<std::int64_t>& shape) {
    return {data,
            {kDLCPU, 0},
            static_cast<int>(shape.size()),
            {kDLFloat, 32, 1},
            shapes.emplace_back(shape).data(),
            nullptr,
            0};
  }

  void set(const char* name, const RopejitValue& value) {
    given.push_back({ropejit_key(name), value});
    call.options = given.data();
    call.option_count = given.size();
  }

  testing::AssertionResult refused(RopejitStatus status, const char* words) {
    const std::int32_t found = ropejit_apply(runtime, &call, nullptr);
    const std::string message = ropejit_last_error();
    if (found == status && message.find(words) != std::string::npos && out[0] == 0.0F)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "status " << found << ": " << message;
  }

  RopejitRuntime* runtime = nullptr;
  std::deque<std::vector<std::int64_t>> shapes;
  std::vector<float> in{3.0F, 4.0F}, out{0.0F, 0.0F};
  double frequency = 1.0;
  DLTensor x = view(in.data(), {1, 1, 2}), y = view(out.data(), {1, 1, 2});
  DLTensor frequencies = view(&frequency, {1});
  std::vector<RopejitOption> given;
  RopejitCall call{&x, &y, 1, nullptr, 0};
};

TEST_F(CInterface, FollowsStridesAndTheByteOffset) {
  std::vector<float> spread{9.0F, 3.0F, 9.0F, 4.0F};
  std::int64_t strides[]{4, 4, 2};
  x.data = spread.data();
  x.byte_offset = sizeof(float);
  x.strides = strides;
  ASSERT_EQ(ropejit_apply(runtime, &call, nullptr), ROPEJIT_OK) << ropejit_last_error();
  EXPECT_NEAR(out[0], 3 * std::cos(1) - 4 * std::sin(1), 1e-5);
  EXPECT_NEAR(out[1], 4 * std::cos(1) + 3 * std::sin(1), 1e-5);
}

TEST_F(CInterface, ShiftRollsAWindowThroughItsWorkspace) {
  std::vector<float> rows{0.0F, 0.0F, 3.0F, 4.0F, 1.0F, 0.0F};
  const DLTensor newer = view(&rows[2], {2, 1, 2});
  const DLTensor older = view(rows.data(), {2, 1, 2});
  call = {&newer, &older, 1, nullptr, 0};
  set("offset", {});
  set("by", c_integer(-1));
  set("scale", c_integer(2));  // The forward's, which a shift does not apply again.
  EXPECT_TRUE(refused(ROPEJIT_INVALID_TYPE, "by is an option of Rope.shift and ropejit_shift"));
  EXPECT_EQ(ropejit_shift(runtime, &call, nullptr, nullptr), ROPEJIT_INVALID_ARGUMENT);

  std::size_t floats = 0;
  ASSERT_EQ(ropejit_workspace_size(&call, &floats), ROPEJIT_OK);
  std::vector<float> memory(floats);
  const DLTensor workspace = view(memory.data(), {std::ssize(memory)});
  ASSERT_EQ(ropejit_shift(runtime, &call, &workspace, nullptr), ROPEJIT_OK) << ropejit_last_error();
  EXPECT_NEAR(rows[0], 3 * std::cos(1) + 4 * std::sin(1), 1e-5);
  EXPECT_NEAR(rows[3], -std::sin(1), 1e-5);
  EXPECT_EQ(rows[4], 1.0F);

  const char* name = nullptr;
  call.outputs = nullptr;
  ASSERT_EQ(ropejit_kernel_name(&call, nullptr, &name), ROPEJIT_OK);
  EXPECT_STREQ(name, "d2-half-fp32-ids-frequencies.fp64-strided-slots-shift-w1");
}

TEST_F(CInterface, BackwardGivesTheGradientsOfInputAndWeight) {
  std::vector<float> weights{1.0F, 1.0F}, of_weights(2);
  // Rotated back, this is (1, 0).
  std::vector<float> of_output{std::cos(1.0F), std::sin(1.0F)};
  const DLTensor weight = view(weights.data(), {2});
  set("norm", c_text("per_head"));
  set("norm_weight", c_tensor(&weight));
  call.outputs = nullptr;
  std::size_t floats = 0;
  ASSERT_EQ(ropejit_workspace_size(&call, &floats), ROPEJIT_OK) << ropejit_last_error();
  std::vector<float> scratch(floats);
  const DLTensor workspace = view(scratch.data(), {static_cast<std::int64_t>(floats)});
  const DLTensor dy = view(of_output.data(), {1, 1, 2}), dw = view(of_weights.data(), {2});
  const RopejitValue item = c_tensor(&dw);
  const RopejitGradients gradients{&dy, &y, c_list(&item, 1), {}, &workspace};
  ASSERT_EQ(ropejit_backward(runtime, &call, &gradients, nullptr), ROPEJIT_OK)
      << ropejit_last_error();
  const double rms = std::sqrt(12.5);
  EXPECT_NEAR(of_weights[0], 3 / rms, 1e-5);
  EXPECT_NEAR(of_weights[1], 0.0, 1e-5);
  EXPECT_NEAR(out[0], 16 / (25 * rms), 1e-5);
  EXPECT_NEAR(out[1], -12 / (25 * rms), 1e-5);
  const char* name = nullptr;
  ASSERT_EQ(ropejit_kernel_name(&call, &gradients, &name), ROPEJIT_OK);
  EXPECT_NE(std::string(name).find("head_norm-backward"), std::string::npos) << name;
}

TEST_F(CInterface, BadTensorsAreNamed) {
  const DLTensor good = x;
  x.dtype.code = kDLUInt;
  EXPECT_TRUE(refused(ROPEJIT_INVALID_TYPE, "tensors[0] has DLPack's type code 1"));
  x = good;
  x.device.device_type = kDLROCM;
  EXPECT_TRUE(refused(ROPEJIT_INVALID_ARGUMENT, "the CPU or a CUDA device"));
  x = good;
  x.ndim = -1;
  EXPECT_TRUE(refused(ROPEJIT_INVALID_ARGUMENT, "-1 dimensions"));
  x = good;
  x.data = nullptr;
  EXPECT_TRUE(refused(ROPEJIT_INVALID_ARGUMENT, "no data"));
  x = good;
  call.count = 7;
  EXPECT_TRUE(refused(ROPEJIT_INVALID_ARGUMENT, "count is 7"));
  call.count = 1;
  call.outputs = nullptr;
  EXPECT_TRUE(refused(ROPEJIT_INVALID_ARGUMENT, "outputs is null"));
  EXPECT_EQ(ropejit_apply(runtime, nullptr, nullptr), ROPEJIT_INVALID_ARGUMENT);
}

TEST_F(CInterface, BadOptionsAreNamed) {
  EXPECT_EQ(ropejit_key("inplace"), -1);
  EXPECT_EQ(ropejit_key("nrom"), -1);
  EXPECT_NE(std::string(ropejit_last_error()).find("no option 'nrom'"), std::string::npos);
  std::thread([] { EXPECT_STREQ(ropejit_last_error(), ""); }).join();
  set("pairing", c_integer(1));
  EXPECT_TRUE(refused(ROPEJIT_INVALID_TYPE, "pairing must be of kind ROPEJIT_TEXT"));
  set("pairing", c_text(nullptr));
  EXPECT_TRUE(refused(ROPEJIT_INVALID_ARGUMENT, "text of pairing is null"));
  set("pairing", {});
  set("split", c_list(nullptr, 2));
  EXPECT_TRUE(refused(ROPEJIT_INVALID_ARGUMENT, "items of split are null"));
  set("nrom", c_integer(1));
  EXPECT_TRUE(refused(ROPEJIT_INVALID_ARGUMENT, "key is -1"));
}

TEST_F(CInterface, SlotsDoNotScatterATensorInPlace) {
  std::int32_t slot = 0;
  DLTensor slots = view(&slot, {1});
  slots.dtype.code = kDLInt;
  set("slots", c_tensor(&slots));
  y = x;
  EXPECT_TRUE(refused(ROPEJIT_INVALID_ARGUMENT, "unset to_slots"));
}

TEST_F(CInterface, AKernelNamedFromHostTensorsServesTheGpuWithCompilingOff) {
  const char* name = nullptr;
  ASSERT_EQ(ropejit_kernel_name(&call, nullptr, &name), ROPEJIT_OK) << ropejit_last_error();
  EXPECT_EQ(name, kernel_name(Probe().call));
  EXPECT_EQ(ropejit_precompile(runtime, name, 9), ROPEJIT_INVALID_ARGUMENT);
  EXPECT_EQ(ropejit_precompile(runtime, "rope", 90), ROPEJIT_INVALID_ARGUMENT);
  ASSERT_EQ(ropejit_precompile(runtime, name, 90), ROPEJIT_OK) << ropejit_last_error();
  options.compile = false;
  EXPECT_EQ(run_new_engine().cache_hits, 3);

  Runtime again(options);
  again.precompile(name, 90);
  EXPECT_EQ(again.statistics().compiles, 0);
  EXPECT_TRUE(fails_with([] { (void)kernel_name(Probe(0).call); }, {"needs no kernel"}));
}

}  // namespace
}  // namespace ropejit::test
