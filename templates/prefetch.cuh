// ---- Prefetching into the L2 cache, which unlike a load holds no registers

// The lanes that share a token's kHeads heads ask for each 128-byte line of them once. To ask as
// they load, in narrow pieces, would cost more than it gains.
template <class T>
DEVICE void prefetch_heads(const TensorParams& tensor, const ViewParams& view, const Work& work,
                           u32 token, u32 member = 0) {
  constexpr int kLineChannels = 128 / T::kBytes;
  constexpr u32 kLines = (kHeadDim + kLineChannels - 1) / kLineChannels;
#pragma unroll
  for (u32 first = 0; first < kHeads * kLines; first += kLanes) {
    const u32 line = first + work.lane;
    const int j = static_cast<int>(line / kLines);
    if (j >= kHeads || !has_head(tensor, work, j)) continue;
    Lane start{};
    start.channel = static_cast<int>(line % kLines) * kLineChannels;
    const Cursor<T> from(view, token_offset(view, work.sample, token), tensor, work, start,
                         kSumHeads ? tensor.fan : 1);
    prefetch_line(from.at(j, member));
  }
}

// While a thread computes it has no load in flight, so memory would idle unless told what later
// threads will want. With few heads and one channel per access, instructions are the limit instead.
template <class T>
DEVICE void look_ahead(const Params& p, const TensorParams& tensor, const ViewParams& view,
                       const Work& work) {
  const u32 token = work.token + p.geometry.ahead;
  if ((kWidth == 1 && kHeads <= 4) || token >= p.positions.length) return;
  prefetch_heads<T>(tensor, view, work, token);
}
