#pragma once

#include "checks/slots.cuh"

// The rows that one token of a shift reads and writes. A token that is skipped has no target.
struct Move {
  u32 sample, token;
  Place source, target;
};

DEVICE Miss find_move(const ShiftParams& p, u32 nth, Move& move) {
  move = {nth / p.positions.length, nth % p.positions.length, {false, nth}, {}};
  if (p.sources.data) {
    const Slots read{"slots", p.sources, p.source_pages, p.source_page.value};
    const Miss miss = check_slot(p, read, move.sample, move.token, move.source);
    if (miss.text || move.source.row < 0) return miss;
  }
  if (!p.rows.data) return {};
  const Slots written{"out_slots", p.rows, p.check.cache_pages, p.check.page_rows};
  return check_slot(p, written, move.sample, move.token, move.target);
}

DEVICE bool have_one_result(const ShiftParams& p, const Move& a, const Move& b) {
  i64 by_a[kAxes] = {}, by_b[kAxes] = {};
  if (p.positions.indices.data) {
    load_indices(p.positions.indices, a.sample, a.token, by_a);
    load_indices(p.positions.indices, b.sample, b.token, by_b);
  }
  bool same = a.source.row == b.source.row;
  UNROLL(axis, kAxes) same &= by_a[axis] == by_b[axis];
  return same;
}

// Tokens that write one row would race. Each leaves its number in that row's entry of `writers`,
// and so learns of the one before it. The entries are never cleared: whatever number is found there
// counts only if that token does write the row.
DEVICE Miss check_move(const ShiftParams& p, u32 nth) {
  Move own, other;
  if (const Miss miss = find_move(p, nth, own); miss.text || own.target.row < 0) return miss;
  const u32 before = atomicExch(p.writers + own.target.row, nth);
  if (before == nth || before >= p.check.tokens) return {};
  if (find_move(p, before, other).text || other.target.row != own.target.row) return {};
  if (p.in_place) {
    return {"slots",
            "row # of the cache is listed twice, which would shift it twice; list it once, or pass "
            "the slots as out_slots too",
            {own.target.row}};
  }
  if (have_one_result(p, own, other)) return {};
  return {"out_slots",
          "row # of the cache would take two results, from different rows or distances",
          {own.target.row}};
}
