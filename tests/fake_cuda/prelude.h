#pragma once

// All that generated source needs to compile as plain C++. `__CUDA_ARCH__` stays undefined, so the
// conversions that run are those of the oldest architecture.

#include "executor_interface.h"

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names.

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

// The executor points this at the running thread, also after each switch between fibers.
static thread_local ExecutorThread* current_thread;

struct Index {
  unsigned x;
};
#define threadIdx (Index{current_thread->thread})
#define blockIdx (Index{current_thread->block})
#define blockDim (Index{current_thread->block_size})
#define gridDim (Index{current_thread->blocks})

// With CUDA's alignment, UBSan reports a vector access that would fault on a GPU.
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

template <class T>
T __ldcs(const T* address) {
  return *address;
}

template <class T>
void __stcs(T* address, T value) {
  *address = value;
}

// A GPU ignores a wrong address here, and is only slower for it. This way ASan reports it.
inline void prefetch_line(const char* address) {
  static_cast<void>(*static_cast<const volatile char*>(address));
}

inline float* shared_memory() { return current_thread->shared; }

inline void __syncthreads() {
  ExecutorThread* self = current_thread;
  self->barrier();
  current_thread = self;
}

inline float __shfl_sync(unsigned mask, float value, int source, int step = 0) {
  if (mask != 0xffffffffU) __builtin_trap();
  ExecutorThread* self = current_thread;
  const float result = self->shuffle(value, source, step);
  current_thread = self;
  return result;
}

inline float __shfl_xor_sync(unsigned mask, float value, int distance) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % 32) ^ distance, distance);
}

inline float __shfl_down_sync(unsigned mask, float value, int distance) {
  const int own = static_cast<int>(threadIdx.x % 32);
  return __shfl_sync(mask, value, own + distance < 32 ? own + distance : own, -distance);
}

inline bool __any_sync(unsigned mask, bool own) {
  float count = own ? 1.0F : 0.0F;
  for (int distance = 16; distance > 0; distance /= 2)
    count += __shfl_xor_sync(mask, count, distance);
  return count > 0.0F;
}

inline int __clzll(long long bits) { return __builtin_clzll(bits); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return __extension__ static_cast<unsigned __int128>(a) * b >> 64;
}
inline unsigned __umulhi(unsigned a, unsigned b) {
  return static_cast<unsigned long long>(a) * b >> 32;
}
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline int __double2loint(double value) {
  return static_cast<int>(__builtin_bit_cast(long long, value));
}
inline int __double2hiint(double value) {
  return static_cast<int>(__builtin_bit_cast(long long, value) >> 32);
}
inline double __hiloint2double(int high, int low) {
  return __builtin_bit_cast(
      double, static_cast<unsigned long long>(high) << 32 | static_cast<unsigned>(low));
}

// Threads take turns, so nothing comes between.
inline void atomicMax(unsigned* address, unsigned value) {
  if (value > *address) *address = value;
}

inline unsigned atomicExch(unsigned* address, unsigned value) {
  const unsigned old = *address;
  *address = value;
  return old;
}
inline unsigned atomicAdd(unsigned* address, unsigned value) { return (*address += value) - value; }
inline void __threadfence_system() {}

inline void __assertfail(const char* message, const char* /*file*/, unsigned /*line*/,
                         const char* function, unsigned long /*character_bytes*/) {
  current_thread->fail(message, function);
}

// NOLINTEND(readability-identifier-naming)

#define fmaf __builtin_fmaf
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf

template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}
inline int max(int a, int b) { return a < b ? b : a; }
inline float rsqrtf(float value) { return static_cast<float>(1.0 / __builtin_sqrt(value)); }

inline void sincospif(float half_turns, float* sine, float* cosine) {
  constexpr double kPi = 3.14159265358979323846;
  *sine = static_cast<float>(__builtin_sin(kPi * half_turns));
  *cosine = static_cast<float>(__builtin_cos(kPi * half_turns));
}

#define __sincosf(angle, sine, cosine) \
  (*(sine) = __builtin_sinf(angle), *(cosine) = __builtin_cosf(angle))

inline float widen_half(unsigned short bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float size = exponent == 0 ? __builtin_ldexpf(static_cast<float>(fraction), -24)
                             : __builtin_ldexpf(static_cast<float>(fraction + 1024), exponent - 25);
  if (exponent == 31) size = fraction == 0 ? __builtin_inff() : __builtin_nanf("");
  return (bits & 0x8000) != 0 ? -size : size;
}

inline unsigned narrow_to_half(float value) {
  if (__builtin_isnan(value)) return 0x7fff;
  const unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
  const float size = __builtin_fabsf(value);
  if (size >= 65520.0F) return sign | 0x7c00;
  const int exponent = size < 0x1p-14F ? -14 : __builtin_ilogbf(size);
  const auto steps = static_cast<unsigned>(__builtin_rintf(__builtin_ldexpf(size, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + steps);
}

// The executor appends a use of this for each entry point.
template <auto kFunction>
struct Entry;

template <class... Arguments, void (*kFunction)(Arguments...)>
struct Entry<kFunction> {
  static void run(ExecutorThread* thread, void** arguments) {
    current_thread = thread;
    int next = 0;
    // Braces evaluate from left to right, which a call's parentheses need not.
    struct InOrder {
      explicit InOrder(const Arguments&... values) { kFunction(values...); }
    };
    InOrder{*static_cast<const Arguments*>(arguments[next++])...};
  }

  static constexpr ExecutorKernel kKernel{run, sizeof...(Arguments), {sizeof(Arguments)...}};
};
