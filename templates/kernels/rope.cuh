// ---- The kernel

// Always true, like fetch_parameters. A call of few tokens is all latency, and branching on its
// addresses has them worked out while the previous kernel still runs.
template <class In, class Out>
DEVICE bool find_addresses(const TensorParams& tensor, const Work& work, const Lane& lane) {
  const auto first = [&](const ViewParams& view) {
    return token_offset(view, work.sample, work.token);
  };
  const Cursor<In> from(tensor.input, first(tensor.input), tensor, work, lane, 1);
  const Cursor<Out> to(tensor.output, first(tensor.output), tensor, work, lane, 1);
  return (reinterpret_cast<u64>(from.start) & reinterpret_cast<u64>(to.start)) != ~0ULL;
}

template <class In, class Out>
DEVICE void process(Types<In, Out> /*types*/, const Params& p, const TensorParams& tensor,
                    const Work& work) {
  const Lane lane = find_lane(work.lane);
  if (kHeads == 1 && !find_addresses<In, Out>(tensor, work, lane)) return;
  wait_for_previous_kernel();

  const Tile<In> tile = load_tile<In>(tensor, tensor.input, work, lane);
  look_ahead<In>(p, tensor, tensor.input, work);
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
  dispatch(TensorTypes{}, tensor, p, p.tensors[tensor], work);
}
