#pragma once

#include "schedules/work.cuh"

// ---- Positions. Indices from device memory may hold anything: sums wrap, and a coordinate is
// tested against the table before it becomes an address. Other blocks report one that misses.

struct Position {
  bool valid;
  i64 axis[kAxes];  // A floating-point coordinate is held as its bits.
};

// Counts one of this rank's `length` tokens from the start of the token range. False outside it.
DEVICE bool count_token(const PositionParams& p, u32 token, u32 length, u32& count) {
  if (!kSmall && p.context_size > 1) {
    const u32 chunk = length / 2;
    token += (token < chunk ? p.context_rank : 2 * p.context_size - 2 - p.context_rank) * chunk;
  }
  count = kSmall ? token : token - p.begin;
  return kSmall || (token >= p.begin && token < p.end);
}
