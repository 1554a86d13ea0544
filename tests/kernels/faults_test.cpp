// Inputs of the kinds that broke other RoPE kernels. A probe holds (1, 0) in each pair, so position
// p with a frequency of 1 turns it into (cos p, sin p).

#include <cmath>
#include <limits>
#include <numeric>

#include "generator/name.hpp"
#include "tests/kernels/on_device.hpp"
#include "tests/support/expect_error.hpp"

namespace ropejit::test {
namespace {

constexpr double kUnrotated = 0.0;

class Faults : public OnDevice {
 protected:
  /// [..., 2] fp32 probes.
  Tensor probes(const Extents& shape) {
    std::vector<double> values(elements_of(shape));
    for (std::size_t i = 0; i < values.size(); i += 2) values[i] = 1.0;
    return upload(DType::fp32, shape, values);
  }

  /// Row p holds the angle p + 1 for each pair, so that even row 0 shows.
  Coefficients rows(std::int64_t count, std::int64_t pairs = 1) {
    std::vector<double> cos;
    std::vector<double> sin;
    for (std::int64_t p = 1; p <= count; ++p) {
      cos.insert(cos.end(), pairs, std::cos(p));
      sin.insert(sin.end(), pairs, std::sin(p));
    }
    return cos_sin(upload(DType::fp32, {count, pairs}, cos),
                   upload(DType::fp32, {count, pairs}, sin));
  }

  void expect_angles(const Tensor& rotated, const std::vector<double>& angles,
                     double tolerance = 1e-6) {
    const std::vector<double> found = download(rotated, 2 * angles.size());
    for (std::size_t i = 0; i < angles.size(); ++i) {
      ASSERT_NEAR(found[2 * i], std::cos(angles[i]), tolerance) << "probe " << i;
      ASSERT_NEAR(found[2 * i + 1], std::sin(angles[i]), tolerance) << "probe " << i;
    }
  }

  void expect_right(const Workload& workload, int width) {
    const Sample sample(workload);
    const Staging staging(stream(), sample, 0);
    EXPECT_EQ(make_plan(staging.invocation().problem()).operation.width, width);
    apply(staging.invocation().call);
    const Verdict verdict = judge(sample, staging.download());
    EXPECT_TRUE(verdict.passed()) << verdict.first_fault;
  }
};

TEST_P(Faults, OffsetsBeyond32BitsReachTheirRow) {
  constexpr std::int64_t kStride = std::int64_t{1} << 30;
  char* memory = allocate((2 * kStride + 8) * 2);
  const std::vector<std::uint16_t> ones{0x3f80, 0x3f80, 0x3f80, 0x3f80, 0, 0, 0, 0};
  for (int row = 0; row < 3; ++row) overwrite({memory + row * kStride * 2}, ones);
  const Tensor x{memory, DType::bf16, {3, 1, 8}, {kStride, 8, 1}};
  apply({.tensors = {{x, x}}, .coefficients = rows(3, 4)});
  const std::vector<double> last = download({memory + 2 * kStride * 2, DType::bf16}, 8);
  EXPECT_NEAR(last[3], std::cos(3.0), 0x1p-8);
  EXPECT_NEAR(last[7], std::sin(3.0), 0x1p-8);
}

TEST_P(Faults, NoDimensionIsLimitedTo65535) {
  for (const Extents& shape :
       {Extents{1, 65537, 1, 2}, Extents{65537, 1, 1, 2}, Extents{1, 1, 65537, 2}}) {
    const Tensor x = probes(shape);
    Tensor ids = indices({1}, {0});
    ids.shape = {shape[1]};
    ids.strides = {0};
    apply({.tensors = {{x, x}}, .coefficients = rows(1), .positions = Ids{ids}});
    expect_angles(x, std::vector(65537, 1.0));
  }
}

TEST_P(Faults, ChannelsOutsideTheWindowKeepTheirBits) {
  std::vector<std::uint32_t> bits(72);
  std::iota(bits.begin(), bits.end(), 0x7f800001U);  // Signalling NaNs, each with its own payload.
  Tensor x = upload_raw(DType::fp32, {2, 2, 8}, bits);
  x.strides = {48, 12, 1};
  const Tensor y = probes({2, 2, 8});
  apply({.tensors = {{x, y}}, .coefficients = rows(2, 2), .rotary_dim = 4});
  const auto found = download_raw<std::uint32_t>(y.data, 32);
  for (int i = 0; i < 32; ++i) {
    if (i % 8 < 4) continue;
    EXPECT_EQ(found[i], bits[i / 16 * 48 + i / 8 % 2 * 12 + i % 8]) << i;
  }
}

TEST_P(Faults, PaddingTokensKeepInfinitiesAndSignedZeros) {
  const std::vector<std::uint16_t> bits{0x7f80, 0x8000, 0x7f81, 0xff80};
  const Tensor x = upload_raw(DType::bf16, {2, 1, 2}, bits);
  const Tensor same = upload(DType::bf16, {2, 1, 2}, {1, 1, 1, 1});
  const Tensor wide = probes({2, 1, 2});
  apply({.tensors = {{x, same}, {x, wide}}, .coefficients = rows(1), .token_range = {0, 0}});
  EXPECT_EQ(download_raw<std::uint16_t>(same.data, 4), bits);
  EXPECT_EQ(download_raw<std::uint32_t>(wide.data, 2),
            (std::vector<std::uint32_t>{0x7f800000, 0x80000000}));
}

TEST_P(Faults, MisalignedViewsTakeNarrowerAccesses) {
  expect_right({.operation = parse_operation("d46-half-bf16-linear-cos_sin.bf16-w1"),
                .tokens = 2,
                .heads = {3}},
               1);
  const Operation operation = parse_operation("d64-half-bf16-linear-cos_sin.bf16-w8");
  for (const int shift : {1, 2, 4})
    expect_right({.operation = operation, .tokens = 2, .heads = {2}, .shift = shift}, shift);
  expect_right({.operation = operation, .tokens = 2, .heads = {2}, .padding = 2}, 2);
}

TEST_P(Faults, OneMisalignedOutputOrTableIsEnough) {
  const auto shifted = [&](const Extents& shape, const std::vector<double>& values) {
    Tensor tensor = upload(DType::fp32, shape, values);
    tensor.data = static_cast<float*>(tensor.data) + 1;
    return tensor;
  };
  const Tensor x = probes({1, 1, 8});
  const Tensor y = shifted({1, 1, 8}, std::vector(9, 0.0));
  apply({.tensors = {{x, y}}, .coefficients = rows(1, 4), .pairing = Pairing::interleaved});
  expect_angles(y, {1, 1, 1, 1});
  apply({.tensors = {{x, x}},
         .coefficients = angle_table(shifted({1, 4}, {9, 1, 2, 3, 4})),
         .pairing = Pairing::interleaved});
  expect_angles(x, {1, 2, 3, 4});
}

TEST_P(Faults, EmptyTensorsLaunchNothingAndStopNothing) {
  const Tensor none{nullptr, DType::fp32, {0, 4, 2}};
  apply({.tensors = {{none, none}},
         .coefficients = cos_sin({nullptr, DType::fp32, {0, 1}}, {nullptr, DType::fp32, {0, 1}})});
  EXPECT_EQ(engine().statistics().launches + engine().statistics().compiles, 0);
  const Tensor q = probes({2, 1, 2});
  const Tensor k{nullptr, DType::fp32, {2, 0, 2}};
  apply({.tensors = {{k, k}, {q, q}, {k, k}}, .coefficients = rows(2)});
  expect_angles(q, {1, 2});
}

TEST_P(Faults, TableIsNotReadPastItsEnd) {
  expect_right({.operation = parse_operation("d96-half-fp16-linear-cos_sin.fp16-w8"), .heads = {1}},
               8);
}

TEST_P(Faults, OddHeadDimWithAnEvenWindowWorks) {
  expect_right(
      {.operation = parse_operation("d5-r4-half-fp32-linear-cos_sin.fp32-w1"), .tokens = 3}, 1);
}

TEST_P(Faults, AnglesOfAnySizeAreReducedExactly) {
  const std::vector<double> given{0.0, -1e-30, 0x1p-20, -3.0, 1e9, -0x1.234566p47, 0x1p48, 7e13};
  for (const DType dtype : {DType::fp32, DType::fp64}) {
    std::vector<double> angles = given;
    if (dtype == DType::fp32)
      std::ranges::copy(std::vector<float>(given.begin(), given.end()), angles.begin());
    const Tensor head = probes({1, 1, 16});
    apply({.tensors = {{head, head}},
           .coefficients = angle_table(upload(dtype, {1, 8}, angles)),
           .pairing = Pairing::interleaved});
    expect_angles(head, angles, 0x1p-21);
    EXPECT_EQ(download(head, 2), (std::vector{1.0, 0.0}));
  }
  const Tensor head = probes({1, 1, 4});
  apply({.tensors = {{head, head}},
         .coefficients = angle_table(upload(DType::fp32, {1, 2}, {INFINITY, NAN}))});
  for (const double value : download(head, 4)) EXPECT_TRUE(std::isnan(value));
}

TEST_P(Faults, FrequenciesAreAccurateAtAnyPosition) {
  const Tensor one = upload(DType::fp64, {1}, {1.0});
  const Tensor x = probes({1, 1, 2});
  apply({.tensors = {{x, x}}, .coefficients = frequencies(one), .positions = Linear{131071}});
  const std::vector<double> found = download(x, 2);
  EXPECT_NEAR(found[0], -0.817983, 2e-6);
  EXPECT_NEAR(found[1], -0.575242, 2e-6);

  for (const std::int64_t position : {1048575LL, 1LL << 31, -(1LL << 31)}) {
    std::vector<double> ladder;
    std::vector<double> angles;
    for (int pair = 0; pair < 64; ++pair) {
      ladder.push_back(std::pow(1e4, -pair / 64.0));
      angles.push_back(static_cast<double>(std::remainder(
          static_cast<long double>(position) * ladder.back(), 2 * std::acos(-1.0L))));
    }
    const Tensor head = probes({1, 1, 128});
    apply({.tensors = {{head, head}},
           .coefficients = frequencies(upload(DType::fp64, {64}, ladder)),
           .positions = Linear{position},
           .pairing = Pairing::interleaved});
    expect_angles(head, angles, 0x1p-19);
  }
}

TEST_P(Faults, GraphReplayReadsTheNewPositions) {
  const Tensor x = probes({1, 1, 2});
  const Tensor y = probes({1, 1, 2});
  const Tensor ids = indices({1}, {1});
  const Coefficients table = frequencies(upload(DType::fp64, {1}, {1.0}));
  // The first call ever, inside a capture of the strictest kind.
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  ASSERT_EQ(driver().begin_capture(stream().get(), CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
  apply({.tensors = {{x, y}}, .coefficients = table, .positions = Ids{ids}});
  ASSERT_EQ(driver().end_capture(stream().get(), &graph), CUDA_SUCCESS);
  ASSERT_EQ(driver().instantiate_graph(&executable, graph, 0), CUDA_SUCCESS);
  EXPECT_EQ(engine().statistics().tunings, 0);
  overwrite(ids, std::vector<std::int64_t>{5});
  ASSERT_EQ(driver().launch_graph(executable, stream().get()), CUDA_SUCCESS);
  expect_angles(y, {5});
  driver().destroy_executable_graph(executable);
  driver().destroy_graph(graph);
}

TEST_P(Faults, IdOfMinusOneIsPadding) {
  const Tensor x = probes({3, 1, 2});
  apply({.tensors = {{x, x}}, .coefficients = rows(4), .positions = Ids{indices({3}, {0, 3, -1})}});
  expect_angles(x, {1, 4, kUnrotated});
}

TEST_P(Faults, TokensAfterTheLastPackedSequenceAreCopied) {
  const Tensor y = upload(DType::fp32, {8, 1, 2}, std::vector(16, 7.0));
  apply({.tensors = {{probes({8, 1, 2}), y}},
         .coefficients = rows(8),
         .positions = Packed{indices({4}, {0, 2, 2, 5})}});
  expect_angles(y, {1, 2, 1, 2, 3, kUnrotated, kUnrotated, kUnrotated});
}

TEST_P(Faults, ContextParallelRankHoldsTwoChunksOfEachSequence) {
  const Tensor x = probes({6, 1, 2});
  apply({.tensors = {{x, x}},
         .coefficients = rows(8),
         .positions = Packed{indices({3}, {0, 8, 12})},
         .shard = {.context_size = 2, .context_rank = 0}});
  expect_angles(x, {1, 2, 7, 8, 1, 4});
}

TEST_P(Faults, VideoThatOutrunsTheTableWorksFromFrequencies) {
  const Tensor x = probes({12, 1, 6});
  Call call{.tensors = {{x, x}},
            .coefficients = rows(1024, 3),
            .positions = Grid{{12, 1, 1}, {1014, 0, 0}},
            .split = {1, 1, 1},
            .pairing = Pairing::interleaved};
  EXPECT_TRUE(
      fails_with([&] { apply(call); }, {"1024 rows", "start_frame 1014", "12 frames", "1026"}));
  call.coefficients = frequencies(upload(DType::fp64, {3}, {1, 1, 1}));
  apply(call);
  std::vector<double> angles;
  for (int frame = 1014; frame < 1026; ++frame)
    angles.insert(angles.end(), {static_cast<double>(frame), 0, 0});
  expect_angles(x, angles);
}

TEST_P(Faults, NegativeSlotsWriteNothingWhateverTheirPositions) {
  const Tensor q = probes({3, 1, 2});
  const Tensor cache = probes({2, 2, 1, 2});
  apply({.tensors = {{q, q}, {.input = probes({3, 1, 2}), .output = cache, .to_slots = true}},
         .coefficients = rows(6),
         .positions = Ids{indices({3}, {6, 2, kLowest})},
         .slots = indices({3}, {-1, 2, kLowest})});
  expect_angles(cache, {kUnrotated, kUnrotated, 3, kUnrotated});
  expect_angles(q, {kUnrotated, 3, kUnrotated});
}

TEST_P(Faults, NegativeSequencesAndPagesWriteNothing) {
  const Tensor cache = probes({2, 2, 1, 2});
  apply({.tensors = {{.input = probes({4, 1, 2}), .output = cache, .to_slots = true}},
         .coefficients = rows(6),
         .positions = Ids{indices({4}, {99, 99, 0, 4})},
         .slots = indices({4}, {99, -1, 2, 1}),
         .pages = {.table = indices({1, 2}, {1, -7}), .sequences = indices({4}, {-1, 99, 0, 0})}});
  expect_angles(cache, {kUnrotated, kUnrotated, kUnrotated, 5});
}

TEST_P(Faults, WhatAnOutputCannotHoldMakesItsDynamicScaleNan) {
  const Tensor x = upload(DType::fp32, {3, 1, 1, 2}, {NAN, 448, -INFINITY, 1, 0, 448});
  for (const ScaleSpan span : {ScaleSpan::token, ScaleSpan::sequence}) {
    for (const DType dtype : {DType::int8, DType::fp8_e4m3}) {
      const Extents shape = span == ScaleSpan::token ? Extents{3, 1, 1, 1} : Extents{3, 1};
      const Tensor scales = upload(DType::fp32, shape, {7, 7, 7});
      const Tensor y = upload(dtype, x.shape, std::vector(6, 0.0));
      apply({.tensors = {{.input = x, .output = y, .rotate = false, .dynamic_scale = scales}},
             .coefficients = rows(1),
             .scaling = {.span = span, .power_of_two = true}});
      const std::vector<double> found = download(scales, 3);
      EXPECT_EQ(std::isnan(found[0]), dtype == DType::int8);
      EXPECT_TRUE(std::isnan(found[0] * download(y, 1)[0]));
      EXPECT_TRUE(std::isnan(found[1]));
      EXPECT_EQ(found[2], dtype == DType::int8 ? 4 : 1);
    }
  }
}

TEST_P(Faults, SequencesWithoutTokensGetTheLeastScale) {
  const Tensor none{nullptr, DType::fp32, {2, 0, 2, 2}};
  const Tensor scales = upload(DType::fp32, {2, 2}, {7, 7, 7, 7});
  apply({.tensors = {{.input = none,
                      .output = {nullptr, DType::int8, none.shape},
                      .dynamic_scale = scales}},
         .coefficients = rows(1),
         .scaling = {.span = ScaleSpan::sequence, .floor = 0.5}});
  EXPECT_EQ(download(scales, 4), std::vector(4, 0.5));
}

TEST_P(Faults, Fp8RoundsToEvenAndSaturates) {
  const double infinity = std::numeric_limits<double>::infinity();
  const Tensor x =
      upload(DType::fp32, {1, 1, 8}, {2, 34, 38, 1e9, -infinity, 0x1p-8, 0x3p-9, std::nan("")});
  const Tensor y = upload(DType::fp8_e4m3, {1, 1, 8}, std::vector(8, 0.0));
  apply({.tensors = {{.input = x, .output = y, .rotate = false, .scale = 2.0}},
         .coefficients = rows(1, 4)});
  EXPECT_EQ(download_raw<std::uint8_t>(y.data, 8),
            (std::vector<std::uint8_t>{0x38, 0x58, 0x5a, 0x7e, 0xfe, 0x01, 0x02, 0x7f}));
}

TEST_P(Faults, WeightGradientOfNoTokensIsZero) {
  const Tensor none{nullptr, DType::fp32, {0, 1, 2}};
  const Tensor gradient = upload(DType::fp32, {2}, {7, 7});
  const Call forward{.tensors = {{.input = none, .norm_weight = probes({2})}},
                     .coefficients = rows(1),
                     .norm = {NormScope::per_head}};
  engine().run(resolve_backward(forward, {{none, none, gradient}}, {}), stream().get());
  EXPECT_EQ(download(gradient, 2), (std::vector<double>{0, 0}));
}

ROPEJIT_ON_BOTH_BACKENDS(Faults);

}  // namespace
}  // namespace ropejit::test
