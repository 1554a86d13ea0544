#pragma once

#include "positions/indices.cuh"
#include "positions/sequence.cuh"

constexpr const char* kPositionsName = "positions";

DEVICE Position locate(const Params& params, const Work& work) {
  const PositionParams& p = params.positions;
  Position at{};
  u32 count;
  at.valid = count_token(p, work.token, p.length, count);
  if (at.valid) load_indices(p.indices, work.sample, count, at.axis);
  return at;
}
