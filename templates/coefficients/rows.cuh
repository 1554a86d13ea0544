#pragma once

#include "coefficients/columns.cuh"
#include "positions/sequence.cuh"
#include "stages/prefetch.cuh"

using Row = u32;

DEVICE bool has_rows(const TableParams& table, const Position& at) {
  if constexpr (kOneAxis) {
    return static_cast<u64>(at.axis[0]) < table.rows;
  } else {
    bool inside = true;  // An axis without pairs needs no row.
    UNROLL(a, kAxes)
      inside = inside && (split(a) == 0 || static_cast<u64>(at.axis[a]) < table.rows);
    return inside;
  }
}

DEVICE Row row_of(const IndexParams& /*ids*/, i64 at) { return static_cast<Row>(at); }

DEVICE const char* row_address(const PlaneParams& plane, u32 sample, u32 head, Row row) {
  if constexpr (kTablePerHead) {
    return plane.data + sample * plane.batch + head * plane.head + row * plane.row;
  } else {
    return plane.data + settled(sample * plane.batch) + row * plane.row;
  }
}

// Asks L2 for one line of the row that lies `ahead`. The last row may end before its stride does.
DEVICE void prefetch_row(const TableParams& table, u32 sample, Row row, u32 ahead, u32 line) {
  if (u64{row} + ahead + 1 >= table.rows || line * 128 >= table.first.row) return;
  prefetch_line(row_address(table.first, sample, 0, row + ahead) + line * 128);
  if (table.second.data && line * 128 < table.second.row)
    prefetch_line(row_address(table.second, sample, 0, row + ahead) + line * 128);
}
