using Row = u32;

// An axis without pairs needs no row.
DEVICE bool has_rows(const TableParams& table, const Position& at) {
  bool inside = true;
#pragma unroll
  for (int a = 0; a < kAxes; ++a) {
    inside = inside && (split(a) == 0 || static_cast<u64>(at.axis[a]) < table.rows);
  }
  return inside;
}

DEVICE const char* row_address(const PlaneParams& plane, u32 sample, u32 head, Row row) {
  return plane.data + sample * plane.batch + (kTablePerHead ? head * plane.head : 0) +
         row * plane.row;
}
