#pragma once

#include "tiles.cuh"

#ifdef __CUDACC__
DEVICE void prefetch_line(const char* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}
#endif

// The lanes that share a token's kHeads heads ask L2 for each 128-byte line of them once. To ask as
// they load, in narrow pieces, would cost more than it gains.
template <class Type, class T>
DEVICE void prefetch_heads(const Job<T>& job, const ViewParams& view, u32 member = 0) {
  constexpr int kPerLine = 128 / Type::kBytes, kLines = (T::kHeadDim + kPerLine - 1) / kPerLine;
  UNROLL(round, (kHeads * kLines + T::kLanes - 1) / T::kLanes) {
    const u32 line = round * T::kLanes + job.lane;
    const int j = static_cast<int>(line / kLines);
    if (j >= kHeads || !has_head(job, j)) continue;
    Job<T> own = job;
    own.head = head_of(job, j);
    own.channels.first = static_cast<int>(line % kLines) * kPerLine;
    prefetch_line(addresses<Type>(own, view, kSumHeads ? job.tensor.fan : 1)(0, 0, member));
  }
}

template <class T> DEVICE bool move_ahead(Job<T>& job) {  // False past the last token.
  const Section& g = job.section;
  job.token += g.tokens_ahead;
  job.sample += job.token < g.length ? g.samples_ahead : g.samples_ahead + g.wrap;
  job.token -= job.token < g.length ? 0 : g.length;
  return job.sample < g.end_sample;
}

// While a thread computes it has no load in flight, so memory would idle unless told what later
// threads will want. With few heads and one channel per access, instructions are the limit instead.
template <class Type, class T> DEVICE void look_ahead(Job<T> job, const ViewParams& view) {
  if (!kSmall && (kWidth > 1 || kHeads > 4) && move_ahead(job)) prefetch_heads<Type>(job, view);
}
