#pragma once

#include "basics.cuh"

// Values saturate at -128 and 127, and NaN becomes 0.
struct Int8 {
  static constexpr int kBytes = 1;

  // By the last places of 2^23, since the conversion from an integer is slow.
  static DEVICE float get(const u32* word, int i) {
    return __uint_as_float((word[i / 4] >> (i % 4 * 8) & 0xffU) ^ 0x4b000080U) - (0x1p23F + 128);
  }

  static DEVICE u32 nearest_even(float value) {
#ifdef __CUDA_ARCH__
    u32 converted;
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(converted) : "f"(value));
    return converted & 0xffU;
#else
    if ((__float_as_uint(value) & 0x7fffffffU) > 0x7f800000U) return 0;
    return __float_as_uint(-fminf(-fminf(value, 127.0F), 128.0F) + 0x1.8p23F) & 0xffU;
#endif
  }

  template <int N> static DEVICE void put(u32* word, int i, float low, float high) {
    const u32 both = nearest_even(low) | nearest_even(high) << 8;
    word[i / 4] = i % 4 == 0 ? both : word[i / 4] | both << 16;
  }
};
