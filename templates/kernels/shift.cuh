#pragma once

#include "basics.cuh"

// ---- The kernel. T holds the constants of one layer's keys, and a token is a row that moves.

template <class T> struct Job;

// What a thread does to its channels of kHeads heads of one row.
template <class T, class Team> DEVICE void process(const Job<T>& job, Team& /*team*/) {
  const auto row = load_row(job);
  const auto dequantise = find_dequantiser(row);
  const auto rotation = find_rotation(job);
  const auto store = find_store(row.job);
  const auto quantise = find_requantiser(row);
  if constexpr (T::kFindsScales) {
    copy_scales(row.job, dequantise);
  }
  UNROLL(j, kHeads) {
    if constexpr (T::kShufflesResults) {
      if (is_beyond_tensor(job, j)) break;
    } else {
      if (!has_head(row.job, j)) break;
    }
    auto x = hadamard_before(job, dequantise(j, row.tile[j]));
    if (T::kAllRotate || rotation.active) x = rotate(job, rotation, j, x);
    store(j, quantise(j, hadamard_after(job, x)));
  }
}

template <int kFacts> DEVICE void run(const Params& p);  // The schedule, which comes last.
DEVICE void check_indices(const Params& p);

extern "C" __global__ void __launch_bounds__(kMaxBlockSize, kMinBlocks)
    rope(const __grid_constant__ ShiftParams p) {
  // The checks come first, since their atomics would outlast the last rows.
  if (blockIdx.x >= p.check_blocks) return run<0>(p);
  check_indices(p);
}

#include "stages/gather.cuh"
#include "stages/hadamard.cuh"
#include "stages/rotate.cuh"
#include "stages/requantise.cuh"
#include "checks/indices.cuh"
#include "schedules/once.cuh"
