#pragma once

#include "schedules/overlap.cuh"
#include "schedules/teamwork.cuh"
#include "stages/norm.cuh"
#include ROPE_TEAM

// ---- The schedule: a block walks through a fixed list of jobs, and each of its teams adds to
// totals of its own, with no atomics. The totals therefore have the same bits on every run.

// Four neighbouring totals, which travel together.
struct Quad {
  alignas(16) float at[4];

  DEVICE void operator+=(const Quad& more) {
    UNROLL(i, 4) at[i] += more.at[i];
  }
};

// A thread meets the same channels in every job, so their totals can wait in its registers.
template <class T> struct Walker {
  static constexpr int kKept = T::kVectorsByHead ? kHeads : 1, kKinds = T::kHasBias ? 2 : 1;

  const WalkTensorParams& own;
  Values kept[kKinds][kKept];

  DEVICE Values& totals_of(Vector which, int j) { return kept[which][j % kKept]; }

  // What does not change between its jobs can be parked in shared memory, until the walk ends.
#if __CUDA_ARCH__ == 750
  static constexpr bool kParks = false;  // It has too little of it.
#else
  static constexpr bool kParks = kParkedValues > 0 && kLaneSteps<T> == 1 && T::kNormalised;
#endif

  static DEVICE float& parking(int j, int i) {
    const u32 first = threadIdx.x / 32 * 32 * kParkedValues + threadIdx.x % 32 * 4;
    auto* const quads = reinterpret_cast<Quad*>(shared_memory() + kScratchFloats + first);
    return quads[(j * kValues + i) / 4 * 32].at[i % 4];
  }

  static DEVICE void park(int j, const Values& values) {
    UNROLL(i, kValues) parking(j, i) = values.at[i];
  }

  static DEVICE Values parked(int j) {
    Values values;
    UNROLL(i, kValues) values.at[i] = parking(j, i);
    return values;
  }

  DEVICE void flush(const Job<T>& job, float* totals, bool adds) {
    const LaneChannels channels = as_normalised(job).channels;
    UNROLL(i, kKinds * kKept * kParts) {
      const int kind = i / kParts / kKept, j = i / kParts % kKept, part = i % kParts;
      if (!has_head(job, j) || !channels.has[part]) continue;
      const u32 start = kind * (own.pitch / 2) + vector_start(job, j);
      auto* address =
          reinterpret_cast<char*>(totals + start + channels.first + part * channels.gap);
      float* values = kept[kind][j].at + part * kWidth;
      if (adds) {
        const auto before = load<Fp32, kWidth, Use::other>(address);
        UNROLL(n, kWidth) values[n] += Fp32::get(before.word, n);
      }
      store<Use::other>(address, encode<Fp32, kWidth>(values));
    }
    UNROLL(i, kKinds * kKept) kept[i / kKept][i % kKept] = {};
  }
};

// A Tensor's facts hold up to the next that differ.
template <int kFacts> DEVICE void run(const Params& p, const WalkParams& walk) {
  using T = Tensor<kFacts>;
  const u32 index = find_place(p.first_block, blockIdx.x);
  if constexpr (kMixedTensors) {
    if constexpr (T::kNextUnlike < kTensorPlaces) {
      if (index >= T::kNextUnlike) return run<T::kNextUnlike>(p, walk);
    }
  }
  const Section& section = p.sections[index];
  const WalkTensorParams& own = walk.tensors[index];
  const u32 block = blockIdx.x - p.first_block[index], quads = own.pitch / 4;
  const auto find_job = [&](u32 nth, bool any_token) {
    Work work = find_seat<T>(p, section, nth, any_token);
    work.heads &= p.tensors[index].heads;
    return Job<T>{work, p, section, p.tensors[index]};
  };
  // The thread's channels in every job, whether or not a token is left for it.
  const Job<T> seat = find_job(block, true);
  Quad* const row = reinterpret_cast<Quad*>(own.partials) + block * quads;
  Quad* const copies = reinterpret_cast<Quad*>(shared_memory() + kScratchFloats);
  auto* const totals = reinterpret_cast<float*>(own.copies ? copies + seat.team * quads : row);
  if (!fetch_parameters(p, section, index)) return;
  prefetch_job(find_job(block, false), own);
  wait_for_previous_kernel(p.early_trigger);
  constexpr bool kOnePart = kLaneSteps<T> == 1 && !kManyRounds;
  if (!kOnePart) {
    const u32 cleared = own.copies ? own.copies * quads : walk.continues ? 0 : quads;
    for (u32 i = threadIdx.x; i < cleared; i += blockDim.x) (own.copies ? copies : row)[i] = {};
    __syncthreads();
  }

  Walker<T> walker{own, {}};
  prepare(seat, walker);
  Team team{};
#pragma unroll 1
  for (u32 nth = block; nth < own.jobs; nth += own.blocks) {
    take_turns(find_job(nth, false), team, [&](const Job<T>& part) {
      process(part, team, walker);
      if (!kOnePart && quads) walker.flush(part, totals, true);
    });
  }
  if (kOnePart && quads) {
    if (Walker<T>::kParks) __syncthreads();
    walker.flush(seat, totals, !own.copies && walk.continues);
  }
  if (!own.copies) return;

  __syncthreads();
  for (u32 i = threadIdx.x; i < quads; i += blockDim.x) {
    Quad total = walk.continues ? row[i] : Quad{};
#pragma unroll 4
    for (u32 nth = 0; nth < own.copies; ++nth) total += copies[nth * quads + i];
    row[i] = total;
  }
}

// Adds up the blocks' totals, and hands each column to the kernel's `store_total`.
template <int kFacts> DEVICE void add_up_totals(const WalkParams& walk) {
  using T = Tensor<kFacts>;
  const u32 index = find_place(walk.first_summing_block, blockIdx.x);
  if constexpr (kMixedTensors) {
    if constexpr (T::kNextUnlike < kTensorPlaces) {
      if (index >= T::kNextUnlike) return add_up_totals<T::kNextUnlike>(walk);
    }
  }
  constexpr u32 kQuads = kSummingColumns / 4, kInFlight = 8;
  static_assert(kQuads == 8);
  const WalkTensorParams& own = walk.tensors[index];
  const u32 first = (blockIdx.x - walk.first_summing_block[index]) * kSummingColumns;
  const u32 column = first + threadIdx.x % kQuads * 4, own_row = threadIdx.x / kQuads;
  const u32 rows = column < own.pitch ? own.blocks : 0, step = kSummingRows * own.pitch;
  const float* next = own.partials + (own_row * own.pitch + column);
  // Never true. As `fetch_parameters` does, it has the parameters read before the wait.
  if ((rows & own.length & static_cast<u32>(reinterpret_cast<u64>(next))) == ~0U) return;
  wait_for_previous_kernel(walk.early_trigger);

  Quad sum{};
#pragma unroll 1
  for (u32 row = own_row; row < rows; row += kInFlight * kSummingRows, next += kInFlight * step) {
    Quad terms[kInFlight] = {};
    UNROLL(i, int{kInFlight}) {
      if (row + i * kSummingRows < rows) terms[i] = *reinterpret_cast<const Quad*>(next + i * step);
    }
    UNROLL(i, int{kInFlight}) sum += terms[i];
  }
  // A warp adds up its own rows, and the first warp those of all warps.
  UNROLL(i, 4) {
    sum.at[i] += __shfl_xor_sync(~0U, sum.at[i], kQuads);
    sum.at[i] += __shfl_xor_sync(~0U, sum.at[i], 2 * kQuads);
  }
  auto* const by_warp = reinterpret_cast<Quad*>(shared_memory());
  if (threadIdx.x % 32 < kQuads) by_warp[threadIdx.x / 32 * kQuads + threadIdx.x % 32] = sum;
  __syncthreads();
  if (threadIdx.x >= kSummingColumns) return;
  float totals[4] = {};
  UNROLL(warp, int{kQuads * kSummingRows / 32})
    totals[warp % 4] += shared_memory()[warp * kSummingColumns + threadIdx.x];
  store_total(T{}, own, first + threadIdx.x, totals[0] + totals[1] + (totals[2] + totals[3]));
}
