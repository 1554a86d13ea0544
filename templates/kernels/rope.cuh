// ---- The kernel

template <class In, class Out>
DEVICE void process(Types<In, Out> /*types*/, const Params& p, const TensorParams& tensor,
                    const Work& work) {
  const Lane lane = find_lane(work.lane);
  const Tile<In> tile = load_tile<In>(tensor, tensor.input, work, lane);
  look_ahead<In>(p, tensor, tensor.input, work, lane);
  Values sums[kHeads];
  if constexpr (kSumHeads) sum_members(tensor, work, lane, tile, sums);
  const Destination to = find_destination<Out>(p, tensor, work);
  Rotation rotation = find_rotation(p, tensor, work, lane);
  const bool changed = rotation.active || (kSumHeads && tensor.fan > 1);
#pragma unroll
  for (int j = 0; j < kHeads; ++j) {
    if (!has_head(tensor, work, j)) break;
    const auto result = finish<Out>(to, tile.head[j], changed, [&] {
      const Values x = kSumHeads ? sums[j] : decode(tile.head[j]);
      return rotation.active ? rotate(p, work, lane, head_of(tensor, work, j), rotation, x) : x;
    });
    store_head(tensor, to, work, lane, j, result);
  }
}

extern "C" __global__ void __launch_bounds__(kMaxBlockSize) rope(const __grid_constant__ Params p) {
  Work work = find_work(p.geometry, p.geometry.groups, blockIdx.x * blockDim.x + threadIdx.x);
  const u32 tensor = find_tensor(p.geometry.first_group, work.head);
  work.head -= p.geometry.first_group[tensor];
  if (!work.live || !fetch_parameters(p, tensor)) return;
  wait_for_previous_kernel();
  dispatch(TensorTypes{}, tensor, p, p.tensors[tensor], work);
}
