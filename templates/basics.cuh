#pragma once

#include "spec.cuh"
#include "params.h"

#define DEVICE __device__ __forceinline__
#define UNROLL(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)  // NOLINT

DEVICE const ShiftParams& shift_params(const Params& p) {
  return static_cast<const ShiftParams&>(p);
}

// Keeps an offset in a register. The compiler would otherwise compute it again for each head.
DEVICE i64 settled(i64 value) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(value));
#endif
  return value;
}

DEVICE char* settled(char* address) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}
