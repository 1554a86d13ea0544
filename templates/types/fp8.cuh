#pragma once

#include "types/fp16.cuh"

// Values beyond +-kLargest saturate, infinities too.
template <int kFractionBits, int kBias, int kLargest> struct Fp8 {
  static constexpr int kBytes = 1;

  // An e5m2 is the high byte of an fp16. An e4m3 is one too if moved by a bit, at 1/256 its size.
  static DEVICE float get(const u32* word, int i) {
#if __CUDA_ARCH__ >= 890
    const auto pair = static_cast<unsigned short>(word[i / 4] >> (i / 2 % 2 * 16));
    u32 both;
    if constexpr (kFractionBits == 3) {
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(pair));
    } else {
      asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(both) : "h"(pair));
    }
    return widen_half(static_cast<unsigned short>(both >> (i % 2 * 16)));
#else
    const u32 byte = word[i / 4] >> (i % 4 * 8) & 0xffU, size = byte & 0x7fU;
    if (kFractionBits == 2) return widen_half(static_cast<unsigned short>(byte << 8));
    const u32 half = size == 0x7fU ? 0x7fffU : (byte - size) << 8 | size << 7;
    return widen_half(static_cast<unsigned short>(half)) * 256.0F;
#endif
  }

  static DEVICE u32 nearest_even(float value) {
    constexpr int kDropped = 23 - kFractionBits;
    constexpr float kLeastNormal = 1.0F / (1 << (kBias - 1));
    if ((__float_as_uint(value) & 0x7fffffffU) > 0x7f800000U) return 0x7fU;
    const u32 sign = __float_as_uint(value) >> 24 & 0x80U;
    const float size = fminf(fabsf(value), kLargest);
    // The sum's last place is the step between subnormals.
    const u32 steps = __float_as_uint(size + kLeastNormal * (1 << kDropped));
    if (size < kLeastNormal) return sign | (steps & ((2U << kFractionBits) - 1));
    const u32 bits = __float_as_uint(size), odd = bits >> kDropped & 1U;
    const u32 rounded = (bits + (1U << (kDropped - 1)) - 1 + odd) >> kDropped;
    return sign | (rounded - ((127U - kBias) << kFractionBits));
  }

  template <int N> static DEVICE void put(u32* word, int i, float low, float high) {
#if __CUDA_ARCH__ >= 890
    unsigned short converted;
    if constexpr (kFractionBits == 3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(converted) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(converted) : "f"(high), "f"(low));
    }
    const u32 both = converted;
#else
    const u32 both = nearest_even(low) | nearest_even(high) << 8;
#endif
    word[i / 4] = i % 4 == 0 ? both : word[i / 4] | both << 16;
  }
};

struct E4m3 : Fp8<3, 7, 448> {};
struct E5m2 : Fp8<2, 15, 57344> {};
