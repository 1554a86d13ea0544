#pragma once

#include "positions/indices.cuh"
#include "positions/sequence.cuh"

constexpr const char* kPositionsName = "positions";

DEVICE Position locate(const Params& params, const Work& work) {
  const PositionParams& p = params.positions;
  Position at{};
  if constexpr (kShift) {
    // The distance to move: the row's own, or one for all.
    at.valid = true;
    UNROLL(a, kAxes) at.axis[a] = p.origin[a];
    if (p.indices.data) load_indices(p.indices, work.sample, work.token, at.axis);
  } else {
    u32 count;
    at.valid = count_token(p, work.token, p.length, count);
    if (at.valid) load_indices(p.indices, work.sample, count, at.axis);
  }
  return at;
}
