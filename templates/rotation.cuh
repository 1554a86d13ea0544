// ---- The rotation of one lane of one token

struct Rotation {
  bool active;
  Row row[kAxes];
  Matrix matrix[kPairs];
};

DEVICE void fill_matrices(const Params& p, const Work& work, const Lane& lane, u32 head,
                          Rotation& rotation) {
#pragma unroll
  for (int i = 0; i < kPairs; i += kRun) {
    const int pair = lane.pair + i;
    find_matrices(p.table, work.sample, head, on_axis_of(pair, rotation.row), pair,
                  rotation.matrix + i);
  }
}

DEVICE Rotation find_rotation(const Params& p, const TensorParams& tensor, const Work& work,
                              const Lane& lane) {
  Rotation rotation{};
#pragma unroll
  for (Matrix& matrix : rotation.matrix) matrix = {1.0F, 0.0F, 0.0F, 1.0F};
  if (!tensor.rotate || !lane.rotary || !has_head(tensor, work, 0)) return rotation;
  const Position at = locate(p, work);
  rotation.active = at.valid && has_rows(p.table, at);
#pragma unroll
  for (int a = 0; a < kAxes; ++a) rotation.row[a] = static_cast<Row>(at.axis[a]);
  if (rotation.active && !kTablePerHead) fill_matrices(p, work, lane, 0, rotation);
  return rotation;
}

// The fmaf is spelled out, and contraction is off, so that no knob changes a bit. An inactive
// rotation is the identity, which would still spread an infinity to its partner.
DEVICE Values rotate(const Params& p, const Work& work, const Lane& lane, u32 head,
                     Rotation& rotation, Values x) {
  if (kTablePerHead && rotation.active) fill_matrices(p, work, lane, head, rotation);
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const Matrix& m = rotation.matrix[i];
    const float b = kPureRotation ? -m.c : m.b;
    const float d = kPureRotation ? m.a : m.d;
    float& x0 = x.at[kInterleaved ? 2 * i : i];
    float& x1 = x.at[kInterleaved ? 2 * i + 1 : i + kPairs];
    const float y0 = fmaf(m.a, x0, (kConjugate ? m.c : b) * x1);
    x1 = fmaf(d, x1, (kConjugate ? b : m.c) * x0);
    x0 = y0;
  }
  return x;
}
