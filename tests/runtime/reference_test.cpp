// The host reference judges every kernel, so it is itself held to values worked out from the
// formulas: y0 = x0 c0 - x1 s0 and y1 = x1 c1 + x0 s1.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <string>

#include "generator/name.hpp"
#include "measure/verdict.hpp"
#include "ropejit/runtime.hpp"
#include "runtime/host/lanes.hpp"
#include "runtime/host/reference.hpp"
#include "runtime/host/rows.hpp"
#include "runtime/host/scalar.hpp"
#include "tests/support/random_workload.hpp"

namespace ropejit::test {
namespace {

using Floats = std::vector<float>;

class HostReference : public testing::Test {
 protected:
  Tensor tensor(const Extents& shape, const Floats& values) {
    return {floats_.emplace_back(values).data(), DType::fp32, shape, {}, kHost};
  }

  Tensor integers(const Extents& shape, const std::vector<std::int64_t>& values) {
    return {integers_.emplace_back(values).data(), DType::int64, shape, {}, kHost};
  }

  static Floats values_of(const Tensor& tensor, std::size_t count) {
    return {static_cast<float*>(tensor.data), static_cast<float*>(tensor.data) + count};
  }

  Floats rotate(const Extents& shape, const Floats& x, Call call) {
    const Tensor y = tensor(shape, x);
    call.tensors = {{tensor(shape, x), y}};
    runtime.apply(call);
    return values_of(y, x.size());
  }

  /// The row that each pair of each token used, or -1: row r of this table multiplies by r + 2.
  Floats rows_used(std::int64_t batch, std::int64_t tokens, std::int64_t pairs, Call call) {
    Floats cos;
    for (int row = 0; row < 16; ++row) cos.insert(cos.end(), pairs, static_cast<float>(row + 2));
    call.coefficients = cos_sin(tensor({16, pairs}, cos), tensor({16, pairs}, Floats(cos.size())));
    call.pairing = Pairing::interleaved;
    const Floats y =
        rotate({batch, tokens, 1, 2 * pairs}, Floats(batch * tokens * 2 * pairs, 1), call);
    Floats rows;
    for (std::size_t i = 0; i < y.size(); i += 2) rows.push_back(y[i] - 2);
    return rows;
  }

  Runtime runtime{Options{}};

 private:
  std::deque<Floats> floats_;
  std::deque<std::vector<std::int64_t>> integers_;
};

TEST_F(HostReference, PairingsWindowAndConjugate) {
  Call call{.coefficients = cos_sin(tensor({1, 2}, {2, 3}), tensor({1, 2}, {5, 7}))};
  EXPECT_EQ(rotate({1, 1, 4}, {1, 2, 3, 4}, call), (Floats{-13, -22, 11, 26}));
  call.pairing = Pairing::interleaved;
  EXPECT_EQ(rotate({1, 1, 4}, {1, 2, 3, 4}, call), (Floats{-8, 9, -19, 33}));
  call.conjugate = true;
  call.rotary_offset = 1;
  EXPECT_EQ(rotate({1, 1, 6}, {9, 1, 2, 3, 4, 8}, call), (Floats{9, 12, -1, 37, -9, 8}));
}

TEST_F(HostReference, BackwardOfUnequalPartnersIsTheTranspose) {
  Call call{.coefficients = cos_sin(tensor({1, 2}, {2, 3}), tensor({1, 2}, {5, 7}))};
  EXPECT_EQ(rotate({1, 1, 2}, {1, 10}, call), (Floats{-48, 37}));
  call.conjugate = true;
  EXPECT_EQ(rotate({1, 1, 2}, {1, 10}, call), (Floats{72, 25}));
}

TEST_F(HostReference, EveryFormOfCoefficients) {
  Tensor complex = tensor({1, 1}, {2, 5});
  complex.dtype = DType::complex64;
  EXPECT_EQ(rotate({1, 1, 2}, {1, 10}, {.coefficients = complex_table(complex)}),
            (Floats{-48, 25}));
  EXPECT_EQ(rotate({1, 1, 2}, {1, 10}, {.coefficients = packed_table(tensor({1, 2}, {2, 5}))}),
            (Floats{-48, 25}));
  EXPECT_EQ(rotate({1, 1, 2}, {1, 10},
                   {.coefficients = matrix_table(tensor({1, 1, 2, 2}, {1, 2, 3, 4}))}),
            (Floats{21, 43}));
  EXPECT_EQ(rotate({1, 2, 2}, {1, 0, 1, 0},
                   {.coefficients = packed_table(tensor({1, 1, 2, 2}, {2, 5, 3, 7}))}),
            (Floats{2, 5, 3, 7}));
  const Floats angle =
      rotate({1, 1, 2}, {1, 0}, {.coefficients = angle_table(tensor({1, 1}, {257}))});
  EXPECT_NEAR(angle[0], 0.819306, 1e-6);
  EXPECT_NEAR(angle[1], -0.573357, 1e-6);
  const Floats scaled = rotate(
      {1, 1, 2}, {1, 0},
      {.coefficients = frequencies(tensor({1}, {2}), 10), .positions = Ids{tensor({1}, {-2.5})}});
  EXPECT_NEAR(scaled[0], 2.83662, 1e-5);
  EXPECT_NEAR(scaled[1], 9.58924, 1e-5);
}

TEST_F(HostReference, SequencesShardsAndRanges) {
  EXPECT_EQ(rows_used(2, 2, 1, {.positions = Linear{1, integers({2}, {3, -2})}}),
            (Floats{4, 5, -1, 0}));
  EXPECT_EQ(rows_used(1, 4, 1, {.shard = {.context_size = 3, .context_rank = 1}}),
            (Floats{2, 3, 8, 9}));
  EXPECT_EQ(rows_used(1, 5, 1, {.token_range = {2, 4}}), (Floats{-1, -1, 0, 1, -1}));
  EXPECT_EQ(
      rows_used(1, 6, 1,
                {.positions = Packed{integers({4}, {0, 2, 2, 5}), 0, integers({3}, {1, 9, 4})}}),
      (Floats{1, 2, 4, 5, 6, -1}));
}

TEST_F(HostReference, GridsAndAxes) {
  // Tokens 10, 11 and 12 of a 2 x 2 x 3 grid: (1, 1, 1), (1, 1, 2) and padding.
  EXPECT_EQ(rows_used(1, 3, 4,
                      {.positions = Grid{{2, 2, 3}, {5, 0, 0}}, .split = {2, 1, 1}, .shard = {10}}),
            (Floats{6, 6, 1, 1, 6, 6, 1, 2, -1, -1, -1, -1}));
  EXPECT_EQ(rows_used(2, 2, 2,
                      {.positions = Grid{.sample_sizes = integers({2, 2}, {1, 2, 2, 1})},
                       .split = {1, 1}}),
            (Floats{0, 0, 0, 1, 0, 0, 1, 0}));
  EXPECT_EQ(rows_used(1, 1, 8,
                      {.positions = Ids{integers({3, 1}, {4, 5, 6})},
                       .split = {5, 2, 1},
                       .axis_order = AxisOrder::round_robin}),
            (Floats{4, 5, 6, 4, 5, 4, 4, 4}));
}

TEST_F(HostReference, HeadsAreRepeatedAndSummed) {
  const Coefficients twice = packed_table(tensor({1, 2}, {2, 0}));
  const Tensor wide = tensor({1, 4, 2}, Floats(8));
  const Tensor narrow = tensor({1, 2, 2}, {1, 2, 3, 4});
  const Call call{.tensors = {{.input = narrow, .output = wide, .out_heads = 4}},
                  .coefficients = twice};
  runtime.apply(call);
  EXPECT_EQ(values_of(wide, 8), (Floats{2, 4, 2, 4, 6, 8, 6, 8}));
  runtime.backward(call, {{wide, narrow}});
  EXPECT_EQ(values_of(narrow, 4), (Floats{8, 16, 24, 32}));
}

TEST_F(HostReference, NormAndItsBackward) {
  // The heads (1, 7) and (7, 1) have the mean square 25; a quarter turn follows the norm.
  const Tensor x = tensor({1, 2, 2}, {1, 7, 7, 1});
  const Tensor y = tensor({1, 2, 2}, Floats(4));
  Call call{.tensors = {{.input = x, .output = y, .norm_weight = tensor({2}, {4, 9})}},
            .coefficients = packed_table(tensor({1, 2}, {0, 1})),
            .norm = {NormScope::per_head, 0.0, 1.0}};
  runtime.apply(call);
  EXPECT_EQ(values_of(y, 4), (Floats{-14, 1, -2, 7}));

  // Only y[1] = 5 x0 / rms counts: its derivatives are 1 - x0^2 / 50 and -x0 x1 / 50.
  const Tensor weight_gradient = tensor({2}, {0, 0});
  runtime.backward(call, {{tensor({1, 2, 2}, {0, 1, 0, 0}), y, weight_gradient}});
  EXPECT_EQ(values_of(y, 4), (Floats{0.98F, -0.14F, 0, 0}));
  EXPECT_EQ(values_of(weight_gradient, 2), (Floats{0.2F, 0}));

  call.norm = {NormScope::across_heads, 3.0};
  EXPECT_EQ(rotate({1, 2, 2}, {2, 0, 0, 0}, call), (Floats{0, 1, 0, 0}));
}

TEST(Scalars, RoundOnceToNearestEven) {
  const auto bits = [](DType dtype, double value) {
    std::uint16_t code = 0;
    store_real(reinterpret_cast<char*>(&code), dtype, value);
    return code;
  };
  EXPECT_EQ(bits(DType::bf16, 1 + 0x1p-8), 0x3f80);
  EXPECT_EQ(bits(DType::bf16, 1 + 0x1p-8 + 0x1p-40), 0x3f81) << "by way of fp32 this would tie";
  EXPECT_EQ(bits(DType::bf16, 1e300), 0x7f80);
  EXPECT_EQ(bits(DType::fp16, 65519.0), 0x7bff);
  EXPECT_EQ(bits(DType::fp16, -65520.0), 0xfc00);
  EXPECT_EQ(bits(DType::fp16, 0x3p-25), 0x0002);
  EXPECT_EQ(bits(DType::fp8_e4m3, 1e9), 0x7e);
  for (std::uint16_t code = 0; code <= 0x7c00; ++code) {
    ASSERT_EQ(bits(DType::fp16, load_real(reinterpret_cast<char*>(&code), DType::fp16)), code);
  }
}

TEST(Lanes, ConvertEveryValueAndEveryTieAsTheScalarsDo) {
  constexpr int kRun = 9;  // A whole vector, and a remainder.
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    for (std::uint32_t code = 0; code <= 0xffff; ++code) {
      const std::vector codes(kRun, static_cast<std::uint16_t>(code));
      const char* stored = reinterpret_cast<const char*>(codes.data());
      std::vector<float> values(kRun);
      lanes::widen(stored, dtype, 2, kRun, values.data());
      const double exact = load_real(stored, dtype);
      for (const float each : values)
        ASSERT_TRUE(each == exact || (std::isnan(each) && std::isnan(exact))) << code;
      const float value = values[0];
      const auto tie = static_cast<float>(exact + unit_in_last_place(dtype, exact) / 2);
      for (const float x : {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)}) {
        std::vector<std::uint16_t> ours(kRun);
        std::uint16_t expected = 0;
        values.assign(kRun, x);
        lanes::narrow(values.data(), kRun, reinterpret_cast<char*>(ours.data()), dtype);
        store_real(reinterpret_cast<char*>(&expected), dtype, x);
        ASSERT_EQ(ours, std::vector(kRun, expected)) << x;
      }
    }
  }
}

/// The stages that a problem needs beyond a plain rotation, for counting those that were met.
std::vector<std::string> stages_of(const Problem& problem) {
  const Operation& op = problem.operation;
  const auto any = [&](auto holds) { return std::ranges::any_of(problem.tasks, holds); };
  const Channels& first = problem.tasks[0].spec.channels;
  const std::pair<const char*, bool> stages[] = {
      {"layer", op.norm_kind == NormKind::layer},
      {"l2", op.norm_kind == NormKind::l2},
      {"bias", any([](const Task& task) { return task.vectors[kernel::kBias] != nullptr; })},
      {"vectors per head", op.head_vectors},
      {"norm after", op.norm_after},
      {"norm alone", problem.table.kind == TableKind::none},
      {"sections", first.pairing == Pairing::half_by_axis},
      {"reordering", first.reorders()},
      {"own channels", any([&](const Task& task) { return task.spec.channels != first; })},
      {"own tokens", any([](const Task& task) { return task.first_token != 0; })},
      {"fractional", op.fractional},
      {"stepwise", op.rounding == Rounding::stepwise}};
  std::vector<std::string> names;
  for (const auto& [name, present] : stages) {
    if (present) names.push_back(name + std::string(op.backward ? ", backward" : ""));
  }
  return names;
}

TEST(Rows, RandomCallsMeetTheBound) {
  int taken = 0;
  std::map<std::string, int> taken_with;
  for (std::uint32_t seed = 0; seed < 900; ++seed) {
    Sample sample(test::RandomWorkload(seed).workload);
    Results before;
    for (const auto& buffer : sample.buffers) before.push_back(buffer.bytes);
    const Problem problem = sample.invocation.problem();
    const bool took = run_rows(problem, seed % 2 == 0 ? 64 : 1 << 30);
    for (const std::string& stage : stages_of(problem)) taken_with[stage] += took ? 1 : 0;
    if (!took) continue;
    Results results;
    for (std::size_t i = 0; i < before.size(); ++i) {
      results.push_back(sample.buffers[i].bytes);
      std::copy(before[i].begin(), before[i].end(), sample.buffers[i].bytes.begin());
    }
    const Verdict verdict = judge(sample, results);
    ASSERT_TRUE(verdict.passed()) << seed << ": " << verdict.first_fault;
    ++taken;
  }
  EXPECT_GT(taken, 400);
  EXPECT_EQ(taken_with.size(), 23) << "each in both directions, but stepwise only forward";
  for (const auto& [stage, count] : taken_with) EXPECT_GE(count, 3) << stage;
}

TEST(Judge, NoticesAWrongAMissingAndAStrayWrite) {
  Sample sample({.operation = parse_operation("d8-half-bf16-linear-cos_sin.fp32-w4"),
                 .tokens = 3,
                 .heads = {2},
                 .padding = 4});
  std::vector<char>& output = sample.buffers[1].bytes;
  const std::vector<char> unwritten = output;
  run_on_host(sample.invocation.problem());
  const std::vector<char> right = output;
  std::copy(unwritten.begin(), unwritten.end(), output.begin());
  std::vector<char> bytes = right;
  const auto wrong = [&](const std::vector<char>& result) {
    return judge(sample, {{}, result, {}, {}}).wrong;
  };
  EXPECT_EQ(wrong(right), 0);
  EXPECT_EQ(wrong(unwritten), 48);
  bytes[48] ^= 2;
  EXPECT_EQ(wrong(bytes), 1);
  bytes[16] = 0;
  EXPECT_EQ(wrong(bytes), 2);
}

}  // namespace
}  // namespace ropejit::test
