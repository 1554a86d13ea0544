// ---- Coefficients. Each kind of table defines find_matrices, for kRun pairs that share an axis.

// (y0, y1) = (a x0 + b x1, c x0 + d x1). A pure rotation, with d = a and b = -c, leaves b and d
// unread, and they take no registers.
struct Matrix {
  float a, b, c, d;
};

template <int N, class Real>
DEVICE void load_columns(const char* row, i64 stride, int column, Real* out) {
  constexpr Evict kEvict = kKeepTable ? Evict::last : Evict::normally;
  if constexpr (kStridedTable) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      out[i] = static_cast<Real>(load<TableType, 1, kEvict>(row + (column + i) * stride)[0]);
    }
  } else {
    const auto columns =
        load<TableType, N, kEvict>(row + static_cast<u32>(column * TableType::kBytes));
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = static_cast<Real>(columns[i]);
  }
}
