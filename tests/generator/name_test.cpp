#include "generator/name.hpp"

#include <gtest/gtest.h>

#include "generator/schedule.hpp"
#include "generator/variants.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/random_workload.hpp"

namespace ropejit::test {
namespace {

TEST(Names, EverySpecComesBackFromItsName) {
  for (std::uint32_t seed = 0; seed < 2000; ++seed) {
    Spec spec{RandomWorkload(seed).workload.operation,
              {static_cast<std::uint8_t>(1 + seed % 8), static_cast<CacheHints>(seed % 4)}};
    spec.operation.width = static_cast<std::uint8_t>(widest_access(spec.operation));
    ASSERT_TRUE(parse_spec(name_of(spec)) == spec) << name_of(spec);
    ASSERT_TRUE(parse_operation(name_of(spec.operation)) == spec.operation) << name_of(spec);
  }
}

// Caches hold names, so a released word must keep its meaning.
TEST(Names, ReleasedWordsKeepTheirMeaning) {
  const Channels channels{192, 64, 128, Pairing::interleaved};
  const TensorSpec first{channels, DType::fp16, DType::fp16, NormScope::per_head, {DType::fp16}};
  const TensorSpec cached{
      channels, DType::bf16, DType::fp8_e4m3, NormScope::per_head, {DType::fp32}};
  const Operation expected{.tensors = {first, cached, cached, cached, cached, cached},
                           .split = {11, 11, 10},
                           .axes = 3,
                           .axis_order = AxisOrder::round_robin,
                           .conjugate = true,
                           .positions = PositionKind::ids,
                           .table = TableKind::angles,
                           .table_dtype = DType::fp64,
                           .per_channel = true,
                           .per_head = true,
                           .strided_table = true,
                           .grouped = true,
                           .slots = true,
                           .width = 4};
  EXPECT_TRUE(
      parse_spec(
          "d192-r64-o128-interleaved-conj-fp16_by_fp16.bf16_to_e4m3_by_fp32-ids-robin11.11.10-"
          "angles.fp64-per_channel-per_head-strided-grouped-slots-head_norm-w4-h2-keep_table") ==
      (Spec{expected, {2, CacheHints::keep_table}}));
}

TEST(Names, AnythingElseIsRefused) {
  const auto refused = [](std::string_view name, std::string_view why) {
    return fails_with([&] { parse_spec(name); }, {why});
  };
  EXPECT_TRUE(refused("", "word 1"));
  EXPECT_TRUE(refused("d99999-half-bf16-linear-cos_sin.fp32-w8-h1", "small number"));
  EXPECT_TRUE(refused("d128-half-bf16-linear-cos_sin.fp32-w8-h1-\n#error", "did you mean"));
  EXPECT_TRUE(refused("d128-r128-half-bf16-linear-cos_sin.fp32-w8-h1", "did you mean d128-half"));
  EXPECT_TRUE(refused("d72-half-bf16-linear-cos_sin.fp32-w8-h1", "up to 4"));
  EXPECT_TRUE(refused("d128-half-bf16-grid-split22.21.20-cos_sin.fp32-w8-h1", "64 pairs"));
  EXPECT_TRUE(refused("d128-half-bf16-linear-cos_sin.fp32-w8-h0", "heads per thread"));
  EXPECT_TRUE(refused("d128-half-bf16-linear-cos_sin.fp32-backward-w8-h1", "needs a norm"));
}

TEST(Names, TellTensorsApartOrAreRefused) {
  Spec spec;
  spec.operation.tensors[0].channels = {192, 64, 128};
  for (std::size_t i = 1; i < kMaxTensors; ++i) spec.operation.tensors[i].channels = {64, 64};
  EXPECT_EQ(name_of(spec.operation), "d192.64-r64-o128.0-half-bf16-linear-cos_sin.fp32-w8");
  spec.operation.tensors[3].channels.pairing = Pairing::interleaved;
  EXPECT_TRUE(fails_with([&] { validate(spec); }, {"same pairing"}));
}

TEST(Variants, AreFewAndCoverEveryLoad) {
  for (std::uint32_t seed = 0; seed < 200; ++seed) {
    const Operation operation = RandomWorkload(seed).workload.operation;
    const std::vector<Spec> variants = default_variants(operation);
    ASSERT_LE(variants.size(), 3);
    for (int size_log2 = 0; size_log2 < 45; ++size_log2) {
      for (std::int64_t heads = 1; heads <= 512; heads *= 2) {
        const Load load{std::int64_t{1} << size_log2, heads, (seed + size_log2) % 2 == 0};
        const Spec spec{operation, default_knobs(operation, load)};
        ASSERT_TRUE(keeps_bits(spec, load)) << name_of(spec);
        ASSERT_TRUE(can_serve(spec, heads)) << name_of(spec);
        ASSERT_EQ(std::count(variants.begin(), variants.end(), spec), 1) << name_of(spec);
      }
    }
  }
}

}  // namespace
}  // namespace ropejit::test
