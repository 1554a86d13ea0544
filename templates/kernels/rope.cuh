// ---- The kernel

template <class In, class Out>
DEVICE void process(Types<In, Out> /*types*/, const Params& p, const TensorParams& tensor,
                    const Work& work) {
  const Lane lane = find_lane(work.lane);
  const Tile<In> tile = load_tile<In>(tensor, tensor.input, work, lane);
  const Destination to = find_destination<Out>(p, tensor, work);
  Rotation rotation = find_rotation(p, tensor, work, lane);

  const u32 members = kSumHeads ? tensor.fan : 1;
  Values sums[kHeads];
  if constexpr (kSumHeads) {
#pragma unroll
    for (int j = 0; j < kHeads; ++j) sums[j] = decode(tile.head[j]);
#pragma unroll 1
    for (u32 member = 1; member < members; ++member) {
      const Tile<In> more = load_tile<In>(tensor, tensor.input, work, lane, member);
#pragma unroll
      for (int j = 0; j < kHeads; ++j) {
        const Values addend = decode(more.head[j]);
#pragma unroll
        for (int i = 0; i < kValues; ++i) sums[j].at[i] += addend.at[i];
      }
    }
  }

#pragma unroll
  for (int j = 0; j < kHeads; ++j) {
    if (!has_head(tensor, work, j)) break;
    const auto result = finish<Out>(to, tile.head[j], rotation.active || members > 1, [&] {
      return rotate(p, work, lane, head_of(tensor, work, j), rotation,
                    kSumHeads ? sums[j] : decode(tile.head[j]));
    });
    store_head(tensor, to, work, lane, j, result);
  }
}

extern "C" __global__ void __launch_bounds__(kMaxBlockSize) rope(const __grid_constant__ Params p) {
  Work work = find_work(p.geometry, p.geometry.groups, blockIdx.x * blockDim.x + threadIdx.x);
  const u32 tensor = find_tensor(p.geometry.first_group, work.head);
  work.head -= p.geometry.first_group[tensor];
  wait_for_previous_kernel();
  if (!work.live) return;
  dispatch(TensorTypes{}, tensor, p, p.tensors[tensor], work);
}
