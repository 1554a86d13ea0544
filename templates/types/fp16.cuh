#pragma once

#include "basics.cuh"

#ifdef __CUDACC__
DEVICE float widen_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
#endif

#ifdef __CUDACC__
DEVICE u32 narrow_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

struct Fp16 {
  static constexpr int kBytes = 2;

  static DEVICE float get(const u32* word, int i) {
    return widen_half(static_cast<unsigned short>(word[i / 2] >> (i % 2 * 16)));
  }

  template <int N> static DEVICE void put(u32* word, int i, float low, float high) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word[i / 2]) : "f"(high), "f"(low));
#else
    word[i / 2] = narrow_to_half(low) | narrow_to_half(high) << 16;
#endif
  }
};
