#pragma once

#include "tiles.cuh"

// ---- The Walsh-Hadamard transform of a head, whose threads share a warp. It is a butterfly for
// each bit of a channel's number, in any order. Every thread of the warp takes part.

DEVICE constexpr float inverse_root(int power_of_two) {
  return power_of_two == 1   ? 1.0F
         : power_of_two == 2 ? 0.70710678F
                             : inverse_root(power_of_two / 4) / 2;
}

// Each bit of a value's index and of `rank` must be a bit of its channel. Scaling first keeps sums
// from overflowing where the result does not.
template <class T> DEVICE Values butterflies(Values x, u32 rank) {
  constexpr float kScale = inverse_root(T::kHeadDim);
#pragma unroll
  for (int gap = 1; gap < kValues; gap *= 2) {
    const float scale = gap == 1 ? kScale : 1.0F;
    UNROLL(i, kValues) {
      if ((i & gap) != 0) continue;
      const float low = x.at[i], high = x.at[i + gap] * scale;
      x.at[i] = fmaf(low, scale, high);
      x.at[i + gap] = fmaf(low, scale, -high);
    }
  }
#pragma unroll
  for (int distance = 1; distance < T::kLanes; distance *= 2) {
    const float sign = (rank & distance) != 0 ? -1.0F : 1.0F;
    UNROLL(i, kValues) x.at[i] = fmaf(sign, x.at[i], __shfl_xor_sync(~0U, x.at[i], distance));
  }
  return x;
}

// Gives each part the values of the part `from[part]`, counted through all lanes of the head.
template <class T> DEVICE Values fetch_parts(const Values& x, const int* from) {
  const int first_lane = static_cast<int>(threadIdx.x % 32) & -T::kLanes;
  Values y{};
  UNROLL(i, kValues) {
    const int source = from[i / kWidth];
    UNROLL(part, kParts) {
      const float value =
          __shfl_sync(~0U, x.at[part * kWidth + i % kWidth], first_lane + source / kParts);
      if (source % kParts == part) y.at[i] = value;
    }
  }
  return y;
}

// Whether lanes and parts follow the bits of the channels: for a window of none, half or all.
template <class T> DEVICE constexpr bool follows_bits() {
  constexpr bool kPartsAdjacent = kParts == 2 && (kReorders || (kInterleaved && !kFolded));
  constexpr bool kHalf = 2 * T::kRotaryDim == T::kHeadDim &&
                         (T::kRotaryOffset == 0 || T::kRotaryOffset == T::kRotaryDim);
  return T::kRotaryDim == 0 ||
         (!kByAxis && (T::kRotaryDim == T::kHeadDim || (kHalf && !kPartsAdjacent)));
}

// The values have the channels that the job reads, or with kWritten those that it writes.
template <bool kWritten, class T> DEVICE Values hadamard(const Job<T>& job, const Values& x) {
  if constexpr (follows_bits<T>()) {
    // The rotary lanes come first, even where they have the second half.
    return butterflies<T>(x, job.lane ^ (T::kRotaryOffset == 0 ? 0 : T::kRotaryLanes));
  } else {
    // Put the channels in order, and afterwards back.
    int holder[kParts] = {}, own[kParts] = {};
    UNROLL(lane, T::kLanes) {
      Work work = job;
      work.lane = lane;
      const Job<T> other{work, job.p, job.section, job.tensor};
      const LaneChannels channels = (kWritten ? as_written(other) : other).channels;
      UNROLL(part, kParts) {
        const int nth = (channels.first + part * channels.gap) / kWidth;
        if (work.lane == job.lane) own[part] = nth;
        if (static_cast<u32>(nth / kParts) != job.lane) continue;
        UNROLL(i, kParts) holder[i] = nth % kParts == i ? lane * kParts + part : holder[i];
      }
    }
    return fetch_parts<T>(butterflies<T>(fetch_parts<T>(x, holder), job.lane), own);
  }
}

template <class T> DEVICE Values hadamard_before([[maybe_unused]] const Job<T>& job, Values x) {
  if constexpr (T::kHadamardBefore) {
    x = hadamard<false>(job, x);
  }
  return x;
}

template <class T> DEVICE Values hadamard_after([[maybe_unused]] const Job<T>& job, Values x) {
  if constexpr (T::kHadamardAfter) {
    x = hadamard<true>(job, x);
  }
  return x;
}
