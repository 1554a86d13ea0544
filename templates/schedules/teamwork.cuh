#pragma once

#include "schedules/work.cuh"

// ---- Teams. Every thread takes part in every shuffle and barrier, so none returns early.
//
// A team's `reduce<N, kPass>(job, held, fetch, add)` returns the function from a head j to its N
// sums over the team, which all threads call for all j. `add(data, j)` gives a thread's terms,
// where `data` is `held` for this job and `fetch(part)` for its other parts. Only a thread's first
// turn sums, and later ones get that result again, so a kernel has each of its two passes in one
// place.

#ifdef __CUDACC__
DEVICE float* shared_memory() {
  extern __shared__ __align__(16) float floats[];
  return floats;
}
#endif

// A warp has as many slots as fit in it, and threads left over shadow its last one. A head's team
// is one slot. A token's team is as many as its threads fill, with no gap between its heads.
template <class T>
DEVICE Work find_seat(const Params& p, const Section& section, u32 block, bool any_token = false) {
  constexpr u32 kThreads = kTokenTeam ? kTokenSlotThreads : T::kLaneThreads;
  const u32 first = threadIdx.x / 32 * (32 / kThreads), own = first + threadIdx.x % 32 / kThreads;
  constexpr bool kAllSeated = 32 % kThreads == 0 && !kWholeTokens && !kBackward;
  const u32 end = kAllSeated ? ~0U : min(first + 32 / kThreads, section.slots);
  const u32 slot = kAllSeated ? threadIdx.x / kThreads : min(own, end - 1);
  Work work = find_work(p, section, block * section.slots + slot, threadIdx.x % 32 % kThreads);
  work.heads = !kAllSeated && own >= end ? 0 : any_token ? ~0U : work.heads;
  work.team = kWholeTokens ? divide(slot, section.groups) : slot;
  if constexpr (kTokenTeam) {
    const u32 nth = (slot - work.team * section.groups.value) * kThreads + work.lane;
    work.head = nth / T::kLaneThreads;
    work.lane = nth % T::kLaneThreads;
    if (work.head >= p.tensors[find_place(p.first_block, blockIdx.x)].groups) work.heads = 0;
  }
  return work;
}

struct Sums {
  float at[kSums];

  DEVICE void operator+=(const Sums& more) {
    UNROLL(n, kSums) at[n] += more.at[n];
  }
};

// Gives all kThreads threads of a slot their total.
template <int N, int kThreads> DEVICE Sums share(Sums sums, u32 lane) {
  constexpr bool kEven = (kThreads & (kThreads - 1)) == 0;
  UNROLL(n, N) {
    float& sum = sums.at[n];
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      if (distance >= kThreads) continue;
      const float other =
          kEven ? __shfl_xor_sync(~0U, sum, distance) : __shfl_down_sync(~0U, sum, distance);
      if (2 * distance <= kThreads || lane + distance < kThreads) sum += other;
    }
    if (!kEven) sum = __shfl_sync(~0U, sum, static_cast<int>(threadIdx.x % 32 - lane));
  }
  return sums;
}

// A job has one part, which stays in registers while the team sums. It has several, and all but
// the first are read twice, where a head has more lanes than a warp, or a token more heads than a
// block. Only the kernel with one head per thread takes on the second case.
template <class T>
inline constexpr u32 kLaneSteps = (T::kLanes + T::kLaneThreads - 1) / T::kLaneThreads;

constexpr bool kManyRounds = kWholeTokens && kHeads == 1;

template <class T> DEVICE u32 count_parts(const Job<T>& job) {
  return (kManyRounds ? job.tensor.rounds : 1) * kLaneSteps<T>;
}

template <class T> DEVICE Job<T> part_of(const Job<T>& job, u32 part) {
  Work work = job;
  work.head += part / kLaneSteps<T> * kHeads * job.tensor.groups;
  work.lane += part % kLaneSteps<T> * T::kLaneThreads;
  return {work, job.p, job.section, job.tensor};
}

template <class T, class Team, class Turn>
DEVICE void take_turns(const Job<T>& job, Team& team, const Turn& turn) {
#pragma unroll 1
  for (team.turn = 0; team.turn < count_parts(job); ++team.turn) turn(part_of(job, team.turn));
}

// The thread's own sums over `parts` parts, from this one on.
template <class T, class Data, class Fetch, class Add>
DEVICE void sum_parts(const Job<T>& job, u32 parts, const Data& held, const Fetch& fetch,
                      const Add& add, Sums* by_head) {
  UNROLL(j, kHeads) by_head[j] = add(held, j);
#pragma unroll 1
  for (u32 part = 1; part < parts; ++part) {
    const Data more = fetch(part_of(job, part));
    UNROLL(j, kHeads) by_head[j] += add(more, j);
  }
}
