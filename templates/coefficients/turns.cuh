#pragma once

#include "basics.cuh"

// ---- Angles. They are multiplied and reduced in integers, because some GPUs have little fp64.

// +- 0.(high, low) * 2^exponent. With 96 bits, an angle of 2^48 is as good as a small one.
struct Wide {
  u64 high;
  u32 low;
  int exponent;
  bool negative;
};

constexpr int kNotFinite = 1 << 20;  // As an exponent.

template <int kExponentBits> DEVICE Wide decode_real(u64 bits) {
  constexpr int kMost = (1 << kExponentBits) - 1;
  const int field = static_cast<int>(bits >> (63 - kExponentBits)) & kMost;
  return {bits << kExponentBits | 1ULL << 63, 0,
          field == kMost ? kNotFinite : field - kMost / 2 + 1, bits >> 63 != 0};
}

DEVICE Wide widen(float x) { return decode_real<8>(static_cast<u64>(__float_as_uint(x)) << 32); }
DEVICE Wide widen(double x) { return decode_real<11>(__double_as_longlong(x)); }

DEVICE Wide widen(i64 n) {
  const u64 size = n < 0 ? 0 - static_cast<u64>(n) : n;
  const int zeros = __clzll(static_cast<i64>(size | 1));
  return {size << zeros, 0, 64 - zeros, n < 0};
}

// b has no low word. A shift has few heads to share this work, and so keeps only 64 bits, which are
// enough for angles up to 2^36.
DEVICE Wide times(const Wide& a, const Wide& b) {
  if constexpr (kShift) {
    const u32 a1 = a.high >> 32, b1 = b.high >> 32;
    const auto a0 = static_cast<u32>(a.high), b0 = static_cast<u32>(b.high);
    return {u64{a1} * b1 + __umulhi(a1, b0) + __umulhi(a0, b1), 0, a.exponent + b.exponent,
            a.negative != b.negative};
  } else {
    const u64 rest = a.low * (b.high >> 32), middle = a.high * b.high + rest;
    return {__umul64hi(a.high, b.high) + (middle < rest ? 1 : 0), static_cast<u32>(middle >> 32),
            a.exponent + b.exponent, a.negative != b.negative};
  }
}

// The constant is 1 / (2 pi). Its first bit is 0, so that the longest shift below leaves nothing.
DEVICE Wide in_turns(const Wide& radians) {
  return times({0x517cc1b727220a94ULL, 0xfe13abe8U, -1, false}, radians);
}

DEVICE void sine_and_cosine(const Wide& turns, float* sine, float* cosine) {
  const int shift = min(max(64 - turns.exponent, 0), 95);
  const u64 bits = shift < 32 ? turns.high << 32 | turns.low : turns.high;
  const auto fraction = static_cast<int>(bits >> (shift < 32 ? shift : shift - 32));
  const float unit = turns.exponent > kNotFinite / 2 ? __uint_as_float(~0U) : 0x1p-31F;
  const float half_turns = static_cast<float>(fraction) * (turns.negative ? -unit : unit);
  if constexpr (kNarrowOutputs) {
    __sincosf(half_turns * 3.14159265F, sine, cosine);  // Off by 2^-21, which they cannot show.
  } else {
    sincospif(half_turns, sine, cosine);
  }
}
