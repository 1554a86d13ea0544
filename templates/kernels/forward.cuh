#pragma once

#include "basics.cuh"

// ---- The kernel. T holds the constants of one tensor.

template <class T> struct Job;
template <class T> struct Held;

// What a thread does to its channels of kHeads heads of one token.
template <class T, class Team> DEVICE void process(const Job<T>& job, Team& team) {
  if constexpr (kTwoPasses) {
    if (!begin_pass(job)) return;
  }
  const auto tile = load_input(job);
  const auto heads = decode(job, tile);
  if constexpr (T::kOnlyRotates) {
    const auto rotation = find_rotation(job);
    const auto store = find_store(job);
    const auto quantise = find_quantiser(job);
    UNROLL(j, kHeads) {
      if (!has_head(job, j)) break;
      store(j, rotation.active ? quantise(j, rotate(job, rotation, j, heads[j]))
                               : keep(job, tile, heads, j, quantise));
    }
  } else {
    const auto weights = load_norm_weights(job);
    const auto rotation = find_rotation(job);
    const auto store = find_store(job);
    const auto quantise = find_quantiser(job);
    if constexpr (T::kFindsScales) {
      if (only_quantises(job)) {
        UNROLL(j, kHeads) store(j, quantise(j, passed_on(job, heads[j])));
        return;
      }
    }
    const Held<T> held{job, tile, rotation};
    const auto normalise = find_normaliser(held, weights, team);
    UNROLL(j, kHeads) {
      if (is_past_last_head(job, j)) break;
      const auto compute = [&](decltype(heads[j]) x) {
        x = hadamard_before(job, x);
        x = normalise(j, x);  // A norm that follows the rotation includes it.
        x = T::kNormalised && kNormAfter ? x : rotate(job, rotation, j, x);
        return hadamard_after(job, x);
      };
      store(j, quantise_or_keep(job, rotation, tile, heads, j, compute, quantise));
    }
  }
}

template <int kFacts> DEVICE void run(const Params& p);  // The schedule, which comes last.
DEVICE void check_indices(const Params& p);
DEVICE void prefetch_start(const Params& p);

extern "C" __global__ void __launch_bounds__(kMaxBlockSize, kMinBlocks)
    rope(const __grid_constant__ Params p) {
  prefetch_start(p);
  if (kChecksIndices && blockIdx.x + p.check_blocks > gridDim.x - 1) return check_indices(p);
  run<0>(p);
}

#include "stages/load.cuh"
#include "stages/heads.cuh"
#include "stages/norm.cuh"
#include "stages/rotate.cuh"
#include "stages/hadamard.cuh"
#include "stages/store.cuh"
#include "stages/optional.cuh"
#include "checks/indices.cuh"
#include "schedules/once.cuh"
