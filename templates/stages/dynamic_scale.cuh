#pragma once

#include "stages/slots.cuh"
#include "values.cuh"

// ---- Scales that follow from the values. The threads of a head hold all of it, and share a warp.

// Whether no thread of the warp has a head j, which then needs no shuffles. Only tensors with
// different facts are sure to share no warp.
template <class T> DEVICE bool is_beyond_tensor(const Job<T>& job, int j) {
  return kMixedTensors && j * job.tensor.groups >= job.tensor.heads;
}

// The largest magnitude in one part of a lane's values. NaN counts as infinite where the output
// cannot hold it, and else not at all.
template <class T> DEVICE float largest_in(const Job<T>& job, const Values& x, int part) {
  float largest = 0.0F;
  UNROLL(i, kWidth) {
    const float size = fabsf(x.at[part * kWidth + i]);
    largest = fmaxf(largest, T::kHoldsNan ? size : fminf(size, __uint_as_float(0x7f800000U)));
  }
  return job.channels.has[part] ? largest : 0.0F;
}

// Gives all threads of a head the largest of their values.
template <int kThreads> DEVICE float share_largest(float own, u32 lane) {
  constexpr bool kEven = (kThreads & (kThreads - 1)) == 0;
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance >= kThreads) continue;
    const float other =
        kEven ? __shfl_xor_sync(~0U, own, distance) : __shfl_down_sync(~0U, own, distance);
    if (kEven || lane + distance < kThreads) own = fmaxf(own, other);
  }
  return kEven ? own : __shfl_sync(~0U, own, static_cast<int>(threadIdx.x % 32 - lane));
}

// Both quotients below are rounded as `/` would. That operator also branches for values which no
// scale has, and so keeps the work on a thread's heads from overlapping.
template <class T> DEVICE float scale_for(const Job<T>& job, float largest) {
  constexpr float kInverse = 1.0F / T::kLargest;
  const float near = largest * kInverse, rest = fmaf(near, -T::kLargest, largest);
  const float scale = fmaxf(fmaf(rest, kInverse, near), job.p.scale_floor);
  const u32 bits = (__float_as_uint(scale) + job.p.spare_bits) & ~job.p.spare_bits;
  return __uint_as_float(largest <= 0x1.fffffep127F ? bits : 0x7fffffffU);  // Else NaN.
}

DEVICE float inverse_of(float scale) {
#ifdef __CUDA_ARCH__
  float near;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(near) : "f"(scale));
  return fmaf(near, fmaf(-scale, near, 1.0F), near);
#else
  return 1.0F / scale;
#endif
}

// Where each block is one part of a power of two of neighbouring lanes, their number. Else 0.
template <class T> DEVICE constexpr int lanes_of_block() {
  constexpr int kLanes = T::kHeadDim / T::kScaleBlocks / kWidth;
  constexpr bool kInOrder = T::kAllRotate && !kByAxis && !kReorders && kWidth > 1;
  return kInOrder && T::kScaleBlocks % kParts == 0 && (kLanes & (kLanes - 1)) == 0 ? kLanes : 0;
}

// Gives each part of a lane the largest magnitude in its block, of which `block` has the number.
template <class T>
DEVICE void share_by_block(const Job<T>& job, const Values& x, const int* block, float* largest) {
  constexpr int kLanes = lanes_of_block<T>();
  if constexpr (kLanes != 0) {
    UNROLL(part, kParts) largest[part] = share_largest<kLanes>(largest_in(job, x, part), job.lane);
  } else {
    UNROLL(nth, T::kScaleBlocks) {
      float own = 0.0F;
      UNROLL(part, kParts) own = fmaxf(own, block[part] == nth ? largest_in(job, x, part) : 0.0F);
      own = share_largest<T::kLaneThreads>(own, job.lane);
      UNROLL(part, kParts) largest[part] = block[part] == nth ? own : largest[part];
    }
  }
}

// For each block of channels of each token. Every thread calls the function for every j.
template <class T> DEVICE auto find_token_scale(const Job<T>& given) {
  Job<T> job = as_written(given);
  if constexpr (kIndexedRows) {
    move_to_slot(job);
  }
  constexpr int kBlock = T::kHeadDim / T::kScaleBlocks;
  const ViewParams& view = given.p.found[place_of(given)];
  const i64 row = job.sample * view.batch + job.token * view.token + job.head * view.head;
  const i64 step = settled(job.tensor.groups * view.head);
  int block[kParts];
  bool begins_block[kParts];
  char* first[kParts];
  UNROLL(part, kParts) {
    const int channel = job.channels.first + part * job.channels.gap;
    block[part] = T::kScaleBlocks == 1 ? 0 : channel / kBlock;
    const bool begins = T::kScaleBlocks == 1 ? job.lane == 0 : channel % kBlock == 0;
    begins_block[part] = job.channels.has[part] && begins;
    first[part] = view.data + settled(row + block[part] * view.channel);
  }
  return [=](int j, Values x) {
    float largest[kParts] = {};
    share_by_block(job, x, block, largest);
    // With one scale for a head, a lane's parts share it.
    constexpr int kScales = T::kScaleBlocks == 1 ? 1 : kParts;
    UNROLL(nth, kScales) {
      const float scale = scale_for(job, largest[nth]), factor = inverse_of(scale);
      UNROLL(i, kValues / kScales) x.at[nth * kWidth + i] *= factor;
      if (begins_block[nth] && has_head(job, j))
        *reinterpret_cast<float*>(first[nth] + j * step) = scale;
    }
    return x;
  };
}

template <class T> DEVICE float* sequence_scale(const Job<T>& job, int j) {
  const ViewParams& view = job.p.found[place_of(job)];
  const u32 group = divide(head_of(job, j), view.members);
  return reinterpret_cast<float*>(view.data + job.sample * view.batch + group * view.head);
}

// Does the clearing pass, and tells whether this pass has more for the job. A block is of one mind.
template <class T> DEVICE bool begin_pass(const Job<T>& job) {
  if constexpr (T::kFindsScales) {
    if (job.p.pass != kClear) return true;
    UNROLL(j, kHeads) {
      if (job.lane == 0 && has_head(job, j)) *sequence_scale(job, j) = scale_for(job, 0.0F);
    }
  }
  return job.p.pass == kWrite;
}

// Positive floats, and NaN above them, are ordered as their bits are, and a maximum is the same in
// any order. A stale read of the scale so far is too small, and costs only an atomic that changes
// nothing.
template <class T> DEVICE auto find_sequence_scale(const Job<T>& job) {
  float scales[kHeads];
  UNROLL(j, kHeads) scales[j] = has_head(job, j) ? *sequence_scale(job, j) : 1.0F;
  return [=](int j, const Values& x) {
    if (job.p.pass == kWrite) return multiply(x, inverse_of(scales[j]));
    float own = 0.0F;
    UNROLL(part, kParts) own = fmaxf(own, largest_in(job, x, part));
    own = share_largest<T::kLaneThreads>(own, job.lane);
    if (job.lane == 0 && has_head(job, j) && fmaf(scales[j], -T::kLargest, own) > 0.0F) {
      atomicMax(reinterpret_cast<u32*>(sequence_scale(job, j)),
                __float_as_uint(scale_for(job, own)));
    }
    return x;
  };
}

template <class T> DEVICE auto find_dynamic_scale(const Job<T>& job) {
  if constexpr (kTwoPasses) {
    return find_sequence_scale(job);
  } else {
    return find_token_scale(job);
  }
}
