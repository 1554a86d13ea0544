// Adds the other members of each of a thread's heads to the first, which `tile` holds.
template <class T>
DEVICE void sum_members(const TensorParams& tensor, const Work& work, const Lane& lane,
                        const Tile<T>& tile, Values* sums) {
#pragma unroll 1
  for (u32 member = 1; member < tensor.fan; ++member) {
    prefetch_heads<T>(tensor, tensor.input, work, work.token, member);
  }
#pragma unroll
  for (int j = 0; j < kHeads; ++j) sums[j] = decode(tile.head[j]);
#pragma unroll 1
  for (u32 member = 1; member < tensor.fan; ++member) {
    const Tile<T> more = load_tile<T>(tensor, tensor.input, work, lane, member);
#pragma unroll
    for (int j = 0; j < kHeads; ++j) {
      const Values addend = decode(more.head[j]);
#pragma unroll
      for (int i = 0; i < kValues; ++i) sums[j].at[i] += addend.at[i];
    }
  }
}
