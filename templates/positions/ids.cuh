DEVICE Coordinate load_id(const IndexParams& ids, u32 axis, u32 sample, u32 token) {
  const i64 bits = load_index(ids, axis, sample, token);
  if constexpr (kSameType<Coordinate, double>) {
    if (ids.real) {
      return ids.wide ? __longlong_as_double(bits) : __uint_as_float(static_cast<u32>(bits));
    }
  }
  return static_cast<Coordinate>(bits);
}

DEVICE Position locate(const Params& params, const Work& work) {
  const PositionParams& p = params.positions;
  Position at{};
  u32 count;
  at.valid = count_token(p, work.token + p.token_offset, p.length, count);
  if (!at.valid) return at;
#pragma unroll
  for (int a = 0; a < kAxes; ++a) at.axis[a] = load_id(p.indices, a, work.sample, count);
  return at;
}
