// Sizes above 2^31 act as 2^31, since no token counts that far.
DEVICE u32 grid_size(const Params& params, u32 sample, int axis) {
  const PositionParams& p = params.positions;
  if (!p.indices.data) {
    return p.sizes[p.sizes_per_sample * (sample - params.geometry.first_sample)][axis];
  }
  const i64 size = load_index(p.indices, axis, sample, 0);
  return size < 0 ? 0 : static_cast<u32>(size > 0x80000000LL ? 0x80000000LL : size);
}

DEVICE Position locate(const Params& params, const Work& work) {
  const PositionParams& p = params.positions;
  u32 size[kAxes];
#pragma unroll
  for (int a = 0; a < kAxes; ++a) size[a] = grid_size(params, work.sample, a);

  Position at;
  u32 count;
  at.valid = count_token(p, work.token + p.token_offset, p.length, count);
#pragma unroll
  for (int a = kAxes - 1; a > 0; --a) {
    at.valid = at.valid && size[a] > 0;
    const u32 rest = count / (size[a] > 0 ? size[a] : 1);
    at.axis[a] = static_cast<Coordinate>(p.origin[a] + (count - rest * size[a]));
    count = rest;
  }
  at.valid = at.valid && count < size[0];
  at.axis[0] = first_coordinate(p, work.sample, count);
  return at;
}
