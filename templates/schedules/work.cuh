#pragma once

#include "lanes.cuh"

// ---- Who does what. A thread's heads share its lane and token, and so one set of coefficients.

struct Work {
  u32 heads;                            // Of its tensor. 0 for a thread with nothing to do.
  u32 sample, token, head, lane, team;  // Its first head, and its team within the block.
  u32 slot[2] = {}, sequence[2] = {};   // Where it goes in a cache: the words of two indices.
};

DEVICE u32 divide(u32 n, const Divisor& divisor) {
  return (__umulhi(n, divisor.multiplier) + n) >> divisor.shift;
}

DEVICE Work find_work(const Params& p, const Section& g, u32 slot, u32 lane) {
  const u32 shift = kSmall ? 0 : g.tile_shift, column = slot >> shift;
  const u32 tile = divide(column, g.groups), in_launch = ((tile - column) << shift) + slot;
  const u32 index = g.first_token + in_launch;
  const u32 outer = divide(index, g.inner), inner = index - outer * g.inner.value;
  const u32 sample = p.first_sample + (!kSmall && g.batch_is_inner ? inner : outer);
  const u32 token = !kSmall && g.batch_is_inner ? outer : inner;
  return {in_launch < g.tokens ? ~0U : 0, sample, token, column - tile * g.groups.value, lane, 0};
}

// The last place whose entry in `first` is at most `index`.
DEVICE u32 find_place(const u32* first, u32 index) {
  u32 place = 0;
  UNROLL(i, kUsualPlaces - 1) place += index >= first[i + 1] ? 1 : 0;
  if constexpr (kManyTensors) {
    UNROLL(i, kTensorPlaces - kUsualPlaces) place += index >= first[kUsualPlaces + i] ? 1 : 0;
  }
  return place;
}

template <class T> struct Job : Work {
  const Params& p;
  const Section& section;
  const TensorParams& tensor;
  LaneChannels channels = find_channels<T>(
      static_cast<int>(lane), (kInterleaved && !kFolded) || (kReadsAdjacent && tensor.rotate));
};

// The same job with the channels that it writes, where those are others than it reads.
template <class T> DEVICE Job<T> as_written(Job<T> job) {
  if constexpr (kReorders) {
    job.channels =
        find_channels<T>(static_cast<int>(job.lane), !kReadsAdjacent && job.tensor.rotate);
  }
  return job;
}

template <class J> DEVICE u32 head_of(const J& job, int j) {
  return job.head + j * job.tensor.groups;
}

template <class J> DEVICE bool has_head(const J& job, int j) { return head_of(job, j) < job.heads; }

// The job's tensor among those of the call.
template <class J> DEVICE i64 place_of(const J& job) { return &job.tensor - job.p.tensors; }
