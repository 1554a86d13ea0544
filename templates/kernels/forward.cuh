#pragma once

#include "basics.cuh"

// ---- The kernel. T holds the facts of one tensor.

template <class T> struct Job;
template <class T> struct Held;

// What a thread does to its channels of kHeads heads of one token.
template <class T, class Team> DEVICE void process(const Job<T>& job, Team& team) {
  if constexpr (kTwoPasses) {
    if (!begin_pass(job)) return;
  }
  const auto tile = load_input(job);
  const auto heads = add_members(job, tile);
  const auto store_head = find_store(job);
  const auto quantise = find_quantiser(job);
  // What does not change keeps its bits, NaN payloads too.
  const auto as_is = [&](int j) {
    if constexpr (kReorders) {
      return quantise(j, reorder(job, heads[j], !kReadsAdjacent));
    } else {
      if constexpr (T::kKeepsType) {
        if (!kSumHeads || job.tensor.fan == 1) return tile.head[j];
      }
      return quantise(j, heads[j]);
    }
  };
  if constexpr (T::kNormalised) {
    const auto weights = load_weights(job);
    const Held<T> held{job, tile, find_rotation(job)};
    look_ahead_in_table(job, held.rotation);
    const auto result = find_norm(held, weights, team);
    UNROLL(j, kHeads) {
      if constexpr (T::kFindsScales) {
        if (is_beyond_tensor(job, j)) break;
        const auto computed = result(j);
        store_head(j, quantise(j, job.tensor.normalise ? computed : passed_on(job, heads[j])));
      } else {
        if constexpr (kHeadTeam) {
          // A LayerNorm has found its means by now, and has too little left to gain.
          if (!kLayerNorm && j > 0 && !__any_sync(~0U, has_head(job, j))) break;
          const auto computed = pinned(quantise(j, result(j)));
          store_head(j, pinned(job.tensor.normalise ? computed : as_is(j)));
        } else {
          if (!has_head(job, j)) break;
          store_head(j, job.tensor.normalise ? quantise(j, result(j)) : as_is(j));
        }
      }
    }
  } else {
    const auto rotation = find_rotation(job);
    UNROLL(j, kHeads) {
      if constexpr (T::kFindsScales) {
        if (is_beyond_tensor(job, j)) break;
        const auto x = heads[j];
        store_head(j, quantise(j, rotation.active && has_head(job, j) ? rotate(job, rotation, j, x)
                                                                      : passed_on(job, x)));
      } else {
        if (!has_head(job, j)) break;
        store_head(j, rotation.active ? quantise(j, rotate(job, rotation, j, heads[j])) : as_is(j));
      }
    }
  }
}

template <int kFacts> DEVICE void run(const Params& p);  // The schedule, which comes last.
DEVICE void check_indices(const Params& p);

extern "C" __global__ void __launch_bounds__(kMaxBlockSize, kMinBlocks)
    rope(const __grid_constant__ Params p) {
  if (!kChecksIndices || blockIdx.x + p.check_blocks < gridDim.x) return run<0>(p);
  check_indices(p);
}

#include "stages/load.cuh"
#include "stages/sum.cuh"
#include "stages/norm.cuh"
#include "stages/rotate.cuh"
#include "stages/store.cuh"
#include "checks/indices.cuh"
#include "schedules/once.cuh"
