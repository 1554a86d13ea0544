#pragma once

#include "checks/stop.cuh"
#include "positions/indices.cuh"
#include ROPE_POSITIONS

DEVICE Miss check_position(const Params& p, u32 sample, u32 token) {
  const Position at = locate(p, {1, sample, token + p.check.token_offset, 0, 0, 0});
  UNROLL(a, kAxes) {
    const bool padding = !at.valid || (!kGrid && at.axis[a] == -1);
    if (padding || split(a) == 0 || static_cast<u64>(at.axis[a]) < p.table.rows) continue;
    return {kPositionsName,
            "token # of sample # is at position #, but the table has # rows",
            {token, sample, at.axis[a], p.table.rows}};
  }
  return {};
}

DEVICE Miss check_cu_seqlens(const Params& p, u32 entry) {
  const PositionParams& own = p.positions;
  const i64 bound = load_index(own.indices, 0, entry);
  const i64 least = entry == 0 ? 0 : load_index(own.indices, 0, entry - 1);
  const i64 most = entry == 0 ? 0 : min(p.check.most_tokens, i64{0x7fffffff});
  if (bound < least || bound > most)
    return {"cu_seqlens", "entry # is #, but must be # to #", {entry, bound, least, most}};
  const u32 chunks = 2 * own.context_size;
  if (chunks == 2 || static_cast<u32>(bound) % chunks == 0) return {};
  return {"cu_seqlens",
          "entry # is #, but context parallelism needs a multiple of #",
          {entry, bound, chunks}};
}

DEVICE Miss check_grid(const Params& p, u32 sample) {
  i64 size[kAxes], cells = 1;
  load_indices(p.positions.indices, sample, 0, size);
  UNROLL(a, kAxes) {
    if (static_cast<u64>(size[a]) >> 31 != 0)
      return {"grid", "axis # has the size #, but sizes are 0 to #", {a, size[a], 0x7fffffff}};
    cells = min(cells, i64{1} << 31) * size[a];
  }
  if (cells <= p.check.most_tokens) return {};
  return {"grid",
          "sample # has # cells, but the tensors have # tokens for them; a shard needs its "
          "token_offset, even if that is 0",
          {sample, cells, p.check.most_tokens}};
}
