#pragma once

#include "basics.cuh"

// ---- Checks of indices. Extra blocks make them, so that the working blocks are not delayed.

// An index that misses, or nothing. Each # of the text stands for the next value.
struct Miss {
  const char *argument, *text;
  i64 value[4];
};

#if defined(__CUDACC__) && !defined(__CUDACC_RTC__)
extern "C" __device__ void __assertfail(const char*, const char*, u32, const char*, size_t);
#endif

// Ends the job with a device-side assertion. Only the first thread to come here writes a message.
// Inlined, it would put the checks' code ahead of the work's.
static __device__ __noinline__ void stop(Miss miss) {
  static char message[256];
  static u32 callers;
  if (atomicAdd(&callers, 1U) != 0) return;
  char* end = message;
  for (const char* c = miss.text; *c != 0; ++c) {
    *end++ = *c;
    if (*c != '#') continue;
    const bool negative = miss.value[0] < 0;
    u64 size = negative ? 0 - static_cast<u64>(miss.value[0]) : miss.value[0];
    end[-1] = '-';
    end += negative;
    for (u64 rest = size; rest > 9; rest /= 10) ++end;
    for (char* digit = end - 1; digit == end - 1 || size != 0; size /= 10)
      *digit-- = '0' + size % 10;
    UNROLL(i, 3) miss.value[i] = miss.value[i + 1];
  }
  __threadfence_system();
  __assertfail(message, "rope-jit", 0, miss.argument, 1);
}
