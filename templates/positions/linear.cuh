#pragma once

#include "positions/offsets.cuh"

constexpr const char* kPositionsName = "offset";

DEVICE Position locate(const Params& params, const Work& work) {
  u32 count;
  const bool valid = count_token(params.positions, work.token, params.positions.length, count);
  return {valid, {first_coordinate(params.positions, work.sample, count)}};
}
