#include <gtest/gtest.h>

#include <random>
#include <set>
#include <vector>

#include "ropejit/runtime.hpp"
#include "runtime/plan/parameters.hpp"
#include "tests/support/expect_error.hpp"

namespace ropejit::test {
namespace {

/// A valid call on [2, 4, 3, 64], which each test spoils in one way.
class Validation : public testing::Test {
 protected:
  static Tensor over(std::vector<float>& memory, const Extents& shape, const Extents& strides = {},
                     std::int64_t first = 0) {
    return {memory.data() + first, DType::fp32, shape, strides, kHost};
  }

  Tensor indices(const Extents& shape) { return {zeros_.data(), DType::int64, shape, {}, kHost}; }

  testing::AssertionResult refused(const std::function<void(Call&)>& spoil,
                                   std::initializer_list<std::string_view> words,
                                   ErrorCode code = ErrorCode::invalid_argument) {
    Call call = valid;
    spoil(call);
    const std::vector<float> before = y;
    const testing::AssertionResult result = fails_with([&] { runtime.apply(call); }, words, code);
    return y == before ? result : testing::AssertionFailure() << "the output was written";
  }

  std::vector<float> x = std::vector(4096, 1.0F), y = std::vector(4096, 7.0F),
                     table = std::vector(4096, 0.5F);
  Call valid{.tensors = {{over(x, {2, 4, 3, 64}), over(y, {2, 4, 3, 64})}},
             .coefficients = angle_table(over(table, {4, 32}))};
  Runtime runtime{Options{}};

 private:
  std::vector<std::int64_t> zeros_ = std::vector<std::int64_t>(64);
};

TEST_F(Validation, WindowMustBeEvenAndFit) {
  EXPECT_TRUE(refused([](Call& c) { c.rotary_dim = 128; }, {"rotary_dim is 128", "head_dim 64"}));
  EXPECT_TRUE(refused([](Call& c) { c.rotary_dim = 3; }, {"rotary_dim is 3", "even"}));
  EXPECT_TRUE(refused([](Call& c) { c.rotary_dim = -2; }, {"rotary_dim is -2"}));
  EXPECT_TRUE(refused([](Call& c) { c.rotary_offset = 64; }, {"rotary_offset is 64"}));
  EXPECT_TRUE(refused([](Call& c) { c.rotary_dim = 16; }, {"angles has 32 columns", "8 pairs"}));
}

TEST_F(Validation, ShapesMustAgree) {
  EXPECT_TRUE(refused([](Call& c) { c.tensors = {}; }, {"tensors is empty"}));
  EXPECT_TRUE(refused([](Call& c) { c.tensors[0].output = {}; }, {"tensors[0].output is missing"}));
  EXPECT_TRUE(refused([](Call& c) { c.tensors[0].output.shape[1] = 5; },
                      {"tensors[0].output", "5 tokens"}));
  EXPECT_TRUE(refused([](Call& c) { c.tensors[0].out_heads = c.tensors[0].output.shape[2] = 4; },
                      {"4 heads", "multiple"}));
  EXPECT_TRUE(refused([](Call& c) { c.tensors[0].input.shape[3] = 2048; }, {"head_dim", "1024"}));
  EXPECT_TRUE(refused([](Call& c) { c.tensors[0].input.shape = {24, 64}; }, {"[24, 64]"}));
  EXPECT_TRUE(
      refused([](Call& c) { c.tensors[0].input.strides = {1}; }, {"4 dimensions but 1 strides"}));
  EXPECT_TRUE(refused(
      [&](Call& c) {
        c.coefficients.first = over(table, {3, 4, 32});
      },
      {"batch 3"}));
  EXPECT_TRUE(refused(
      [&](Call& c) {
        c.coefficients.first = over(table, {1, 4, 2, 32});
      },
      {"2 heads"}));
  EXPECT_TRUE(refused(
      [&](Call& c) {
        c.coefficients = cos_sin(over(table, {4, 32}), over(table, {5, 32}));
      },
      {"sin has shape [5, 32]"}));
}

TEST_F(Validation, WrongDtypesHaveTheirOwnCode) {
  constexpr ErrorCode kType = ErrorCode::invalid_type;
  EXPECT_TRUE(refused([](Call& c) { c.tensors[0].input.dtype = DType::fp64; },
                      {"tensors[0].input is fp64", "fp16, bf16 or fp32"}, kType));
  EXPECT_TRUE(refused([](Call& c) { c.coefficients.kind = Coefficients::Kind::complex; },
                      {"complex64"}, kType));
  EXPECT_TRUE(refused([&](Call& c) { c.positions = Ids{over(x, {4})}; },
                      {"position ids", "int32 or int64"}, kType));
}

TEST_F(Validation, VisiblePositionsMustLieInTheTable) {
  EXPECT_TRUE(refused([](Call& c) { c.positions = Linear{1}; }, {"4 rows", "offset 1", "needs 5"}));
  EXPECT_TRUE(refused([](Call& c) { c.positions = Linear{-1}; }, {"offset is -1"}));
  EXPECT_TRUE(refused([](Call& c) { c.shard.token_offset = 4; }, {"needs 8"}));
  EXPECT_TRUE(refused([](Call& c) { c.shard.context_size = 2; }, {"needs 8"}));
  const auto on_grid = [](const Grid& grid) {
    return [grid](Call& c) {
      c.positions = grid;
      c.split = {16, 16};
    };
  };
  EXPECT_TRUE(refused(on_grid({{1, 4}, {0, 1}}), {"4 rows", "needs 5"}));
  EXPECT_TRUE(refused(on_grid({{2, -2}}), {"size -2"}));
  EXPECT_TRUE(refused(on_grid({{1, 2, 2}}), {"grid has 3 axes", "split has 2"}));
}

TEST_F(Validation, SecondReadingsAreRefusedWithTheWayToChoose) {
  EXPECT_TRUE(refused([](Call& c) { c.tensors[0].output.shape[2] = 1; }, {"out_heads=1"}));
  EXPECT_TRUE(refused([](Call& c) { c.tensors[0].out_heads = 6; }, {"out_heads is 6", "3 heads"}));
  EXPECT_TRUE(refused([](Call& c) { c.norm.epsilon = 0.1; }, {"epsilon", "scope is none"}));
  EXPECT_TRUE(refused([](Call& c) { c.norm = {NormScope::per_head, 0.1, 1.0}; }, {"norm_weight"}));
  EXPECT_TRUE(refused(
      [](Call& c) {
        c.tensors[0].input.shape = c.tensors[0].output.shape = {3, 4, 64};
        c.layout = Layout::bhsd;
      },
      {"[3, 4, 64]", "[H, S, D]", "[T, H, D]"}));
  valid.positions = Grid{{2, 4}};
  valid.split = {2, 30};
  EXPECT_TRUE(refused([](Call& c) { c.axis_order = AxisOrder::round_robin; }, {"[16, 16]"}));
  EXPECT_TRUE(refused([](Call&) {}, {"8 cells", "4 tokens", "Shard::partial"}));
  valid.shard.partial = true;
  EXPECT_NO_THROW(runtime.apply(valid));
}

TEST_F(Validation, PositionArgumentsMustFitTheCall) {
  EXPECT_TRUE(refused([](Call& c) { c.split = {22, 21, 21}; }, {"[22, 21, 21]", "32 pairs"}));
  EXPECT_TRUE(refused([&](Call& c) { c.positions = Ids{indices({5})}; }, {"[5]", "4 tokens"}));
  EXPECT_TRUE(refused(
      [&](Call& c) {
        c.positions = Ids{indices({2, 3})};
      },
      {"[2, 3]", "4 tokens"}));
  EXPECT_TRUE(refused(
      [&](Call& c) {
        c.positions = Linear{0, indices({3})};
      },
      {"offsets", "2 sequences"}));
  EXPECT_TRUE(
      refused([&](Call& c) { c.positions = Packed{indices({3})}; }, {"cu_seqlens", "batch is 2"}));
  EXPECT_TRUE(refused([](Call& c) { c.shard.context_rank = 1; }, {"context_rank is 1"}));
  EXPECT_TRUE(refused([](Call& c) { c.token_range = {3, 2}; }, {"token_range"}));
}

TEST_F(Validation, FusionArgumentsMustFitTheCall) {
  EXPECT_TRUE(
      refused([&](Call& c) { c.tensors[0].norm_weight = over(table, {64}); }, {"needs a norm"}));
  EXPECT_TRUE(refused([](Call& c) { c.norm = {NormScope::per_head, -1.0}; }, {"epsilon is -1"}));
  EXPECT_TRUE(
      refused([](Call& c) { c.tensors[0].scale = 2.0; }, {"only an e4m3, e5m2 or int8 output"}));
  EXPECT_TRUE(refused([](Call& c) { c.tensors[0].to_slots = true; }, {"slots is missing"}));
  valid.norm.scope = NormScope::across_heads;
  EXPECT_TRUE(
      refused([&](Call& c) { c.tensors[0].norm_weight = over(table, {64}); }, {"192 elements"}));
}

TEST_F(Validation, SizesThatOverflowAreRefused) {
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();
  EXPECT_TRUE(refused(
      [](Call& c) {
        c.tensors[0].input.shape = {kHuge, kHuge, 3, 64};
      },
      {"overflow"}));
  EXPECT_TRUE(refused(
      [](Call& c) {
        c.tensors[0].input.strides = {-kHuge - 1, 192, 64, 1};
      },
      {"overflow"}));
  EXPECT_TRUE(refused(
      [](Call& c) {
        c.tensors[0].input.shape = {1 << 16, 1 << 16, 1, 64};
      },
      {"split the call"}));
  EXPECT_TRUE(refused(
      [](Call& c) {
        c.tensors[0].input.shape = {kHuge, 0, 1, 64};
      },
      {"split the call"}));
  EXPECT_TRUE(refused([](Call& c) { c.tensors[0].input.shape[0] = -2; }, {"negative size -2"}));
  EXPECT_TRUE(refused([](Call& c) { c.positions = Linear{kHuge}; }, {"offset is"}));
  EXPECT_TRUE(refused([](Call& c) { c.shard.token_offset = kHuge; }, {"token_offset"}));
  EXPECT_TRUE(refused([](Call& c) { c.split = {kHuge, kHuge, 34}; }, {"split is"}));
}

TEST_F(Validation, OutputsShareNothing) {
  EXPECT_TRUE(refused(
      [](Call& c) {
        c.tensors[0].output.strides = {0, 192, 64, 1};
      },
      {"several indices"}));
  EXPECT_TRUE(refused(
      [&](Call& c) {
        c.tensors[0].input = over(y, {2, 4, 3, 64}, {}, 64);
      },
      {"tensors[0].output", "tensors[0].input"}));
  EXPECT_TRUE(refused(
      [&](Call& c) {
        c.coefficients.first = over(y, {4, 32});
      },
      {"overlap angles"}));
  EXPECT_TRUE(refused([](Call& c) { c.tensors.push_back(c.tensors[0]); }, {"tensors[1].output"}));
  EXPECT_TRUE(refused([](Call& c) { c.tensors[0].input.data = nullptr; }, {"no data"}));
  valid.tensors[0].input = valid.tensors[0].output;
  EXPECT_TRUE(refused([](Call& c) { c.tensors.push_back(c.tensors[0]); }, {"tensors[1].input"}));
}

TEST_F(Validation, DisjointSlicesOfOneBufferAreAccepted) {
  const auto in_place = [&](const Extents& shape, const Extents& strides, std::int64_t second) {
    const Tensor q = over(y, shape, strides);
    const Tensor k = over(y, shape, strides, second);
    valid.tensors = {{q, q}, {k, k}};
    EXPECT_NO_THROW(runtime.apply(valid)) << second;
  };
  in_place({2, 4, 2, 64}, {1536, 384, 64, 1}, 128);  // [batch, tokens, qkv, heads, head_dim]
  in_place({2, 4, 2, 64}, {1536, 384, 192, 1}, 64);  // [batch, tokens, heads, qkv, head_dim]
  in_place({2, 2, 3, 64}, {768, 64, 256, 1}, 128);   // Two token ranges of a bhsd buffer.
}

TEST_F(Validation, NoOverlapIsEverAccepted) {
  std::mt19937 random(7);
  int accepted = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const auto below = [&](int count) { return static_cast<std::int64_t>(random() % count); };
    const Extents shape{1 + below(3), 1 + below(3), 2};
    std::set<const float*> seen;
    bool overlaps = false;
    Call call{.coefficients = angle_table(over(table, {4, 1}))};
    Extents strides{below(41) - 20, below(13) - 6, below(5) - 2};
    for (int i = 0; i < 2; ++i, strides[below(3)] += below(2)) {
      const Tensor view = over(y, shape, strides, 100 + below(12));
      call.tensors.push_back({view, view});
      for (std::int64_t e = 0; e < shape[0] * shape[1] * 2; ++e) {
        const std::int64_t at =
            e / 2 / shape[1] * strides[0] + e / 2 % shape[1] * strides[1] + e % 2 * strides[2];
        overlaps |= !seen.insert(static_cast<const float*>(view.data) + at).second;
      }
    }
    if (fails_with([&] { runtime.apply(call); }, {})) continue;
    ++accepted;
    ASSERT_FALSE(overlaps) << "trial " << trial;
  }
  EXPECT_GT(accepted, 400);
}

TEST(Planning, DivisorsDivideExactly) {
  for (const std::int64_t value :
       {1LL, 3LL, 7LL, 64LL, 75600LL, (1LL << 30) + 1, (1LL << 31) - 1, 1LL << 31}) {
    const kernel::Divisor divisor = make_divisor(value);
    for (const std::int64_t n : {std::int64_t{0}, value - 1, std::min(value, kMaxTokens),
                                 kMaxTokens / value * value, kMaxTokens}) {
      const auto high =
          static_cast<std::uint32_t>(static_cast<std::uint64_t>(n) * divisor.multiplier >> 32);
      EXPECT_EQ((high + to_u32(n)) >> divisor.shift, n / value) << n << " / " << value;
    }
  }
}

}  // namespace
}  // namespace ropejit::test
