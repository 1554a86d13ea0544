#pragma once

#include "positions/offsets.cuh"

// An entry of cu_seqlens, which counts the tokens of all context-parallel ranks.
DEVICE u32 sequence_start(const PositionParams& p, u32 sequence) {
  const i64 start = load_index(p.indices, 0, sequence);
  return start < 0 ? 0 : static_cast<u32>(start > 0x7fffffff ? 0x7fffffff : start);
}

constexpr const char* kPositionsName = "cu_seqlens";

DEVICE Position locate(const Params& params, const Work& work) {
  const PositionParams& p = params.positions;
  if (p.sequences == 0) return {};
  const u32 token = work.token;
  const u32 limit = (token + 1) * p.context_size;

  // The last sequence that starts before `limit`. Each step of the search waits for memory, so it
  // takes few steps of many probes. The low word of an entry is enough to steer it.
  constexpr u32 kWays = 8;
  const auto at_most_last = [&](u32 index) {
    return index < p.sequences ? index : p.sequences - 1;
  };
  u32 sequence = 0;
#pragma unroll 1
  for (u32 step = p.sequences; step > 1;) {
    step = (step + kWays - 1) / kWays;
    u32 passed = 0;
#pragma unroll
    for (u32 way = 1; way < kWays; ++way) {
      const u32 probe = at_most_last(sequence + way * step);
      passed +=
          *reinterpret_cast<const u32*>(p.indices.data + probe * p.indices.item) < limit ? 1 : 0;
    }
    sequence = at_most_last(sequence + passed * step);
  }

  u32 start = sequence_start(p, sequence);
  u32 end = sequence_start(p, sequence + 1);
  if (p.context_size > 1) {
    start /= p.context_size;
    end /= p.context_size;
  }
  u32 count;
  const bool valid = count_token(p, token - start, end - start, count);
  return {valid && token >= start && token < end, {first_coordinate(p, sequence, count)}};
}
