// Starts the tile that lies `bytes` after a thread's own on its way into the L2 cache. Unlike a
// load, that holds no registers.
template <class T>
DEVICE void prefetch_tile(const TensorParams& tensor, const ViewParams& view, const Work& work,
                          const Lane& lane, i64 bytes, u32 member = 0) {
  const Cursor<T> from(view, token_offset(view, work.sample, work.token), tensor, work, lane,
                       kSumHeads ? tensor.fan : 1);
#pragma unroll
  for (int i = 0; i < kHeads * kParts; ++i) {
    if (!has_head(tensor, work, i / kParts) || !lane.has[i % kParts]) continue;
    [[maybe_unused]] const char* address =
        from.at(i / kParts, member) + i % kParts * from.gap + bytes;
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
  }
}

// While a thread computes it has no load in flight, so memory would idle unless told what later
// threads will want.
template <class T>
DEVICE void look_ahead(const Params& p, const TensorParams& tensor, const ViewParams& view,
                       const Work& work, const Lane& lane) {
  // With narrow accesses, a prefetch for each load costs more than it gains.
  if (kWidth > 2 && work.token + p.geometry.ahead < p.positions.length) {
    prefetch_tile<T>(tensor, view, work, lane, p.geometry.ahead * view.token);
  }
}
