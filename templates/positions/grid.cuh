#pragma once

#include "positions/offsets.cuh"

// Splits `count` into coordinates, by sizes in device memory. False past the end of the grid.
DEVICE bool unravel_by_indices(const IndexParams& sizes, u32 sample, u32 count, u32* steps) {
  i64 size[kAxes];
  load_indices(sizes, sample, 0, size);
#pragma unroll
  for (int a = kAxes - 1; a > 0; --a) {
    if (size[a] <= 0) return false;
    const u32 rest = size[a] > count ? 0 : count / static_cast<u32>(size[a]);
    steps[a] = count - rest * static_cast<u32>(size[a]);
    count = rest;
  }
  steps[0] = count;
  return count < size[0];
}

DEVICE bool unravel(const Divisor* sizes, u32 count, u32* steps) {
#pragma unroll
  for (int a = kAxes - 1; a > 0; --a) {
    const u32 rest = divide(count, sizes[a]);
    steps[a] = count - rest * sizes[a].value;
    count = rest;
  }
  steps[0] = count;
  return count < sizes[0].value;
}

constexpr const char* kPositionsName = "grid";

DEVICE Position locate(const Params& params, const Work& work) {
  const PositionParams& p = params.positions;
  u32 count;
  const bool in_range = count_token(p, work.token, p.length, count);
  const u32 grid = p.grid_per_sample * (work.sample - params.first_sample);
  u32 steps[kAxes] = {};
  const bool in_grid = p.indices.data ? unravel_by_indices(p.indices, work.sample, count, steps)
                                      : unravel(params.grids[grid], count, steps);
  Position at{in_range && in_grid, {first_coordinate(p, work.sample, steps[0])}};
#pragma unroll
  for (int a = 1; a < kAxes; ++a) at.axis[a] = p.origin[a] + steps[a];
  if constexpr (kFractional) {
    UNROLL(a, kAxes) {
      const double origin = static_cast<double>(at.axis[a] - steps[a]) + params.shift[a];
      at.axis[a] = __double_as_longlong(origin + steps[a] * params.step[a]);
    }
  }
  return at;
}
