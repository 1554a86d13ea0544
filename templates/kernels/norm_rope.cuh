// ---- The kernel

// Completes each head's sum from its lanes' parts; across heads, leaves it in `by_head` too.
DEVICE void sum_lanes(const TensorParams& tensor, const Work& work, float* sums, float* by_head) {
#pragma unroll
  for (int j = 0; j < kHeads; ++j) {
    sums[j] = sum_over<kLaneThreads>(sums[j]);
    if (kAcrossHeads && work.lane == 0 && has_head(tensor, work, j)) {
      by_head[head_of(tensor, work, j)] = sums[j];
    }
  }
}

// After a barrier: replaces every sum by the total of all heads.
DEVICE void sum_heads(const TensorParams& tensor, const float* by_head, float* sums) {
  float total = 0.0F;
#pragma unroll 1
  for (u32 head = threadIdx.x % 32; head < tensor.heads; head += 32) total += by_head[head];
  total = sum_over<32>(total);
#pragma unroll
  for (int j = 0; j < kHeads; ++j) sums[j] = total;
}

template <class In, class Out, class Weight>
DEVICE void process(Types<In, Out, Weight> /*types*/, const Params& p, const NormParams& n,
                    u32 index, const Work& first) {
  const TensorParams& tensor = p.tensors[index];
  const NormTensorParams& norm = n.tensors[index];
  const u32 rounds = kManyRounds ? norm.rounds : 1;

  Tile<In> tile{};
  Rotation rotation{};
  float squares[kHeads] = {};
#pragma unroll 1
  for (u32 round = 0; round < rounds; ++round) {
#pragma unroll 1
    for (int step = 0; step < kLaneSteps; ++step) {
      const Work work = tile_of(tensor, first, round, step);
      const Lane lane = find_lane(work.lane);
      tile = load_tile<In>(tensor, tensor.input, work, lane);
      look_ahead<In>(p, tensor, tensor.input, work);
      if (kLaneSteps == 1 && round == 0) rotation = find_rotation(p, tensor, work, lane);
#pragma unroll
      for (int j = 0; j < kHeads; ++j) {
        const Values x = decode(tile.head[j]);
        squares[j] = add_products(x, x, step == 0 ? 0.0F : squares[j]);
      }
    }
    sum_lanes(tensor, tile_of(tensor, first, round, 0), squares, shared_memory());
  }
  if constexpr (kAcrossHeads) {
    __syncthreads();
    sum_heads(tensor, shared_memory(), squares);
  }

  const Destination to = find_destination<Out>(p, tensor, first);
#pragma unroll 1
  for (u32 turn = 0; turn < rounds * kLaneSteps; ++turn) {
    const Work work = tile_of(tensor, first, turn / kLaneSteps, turn % kLaneSteps);
    const Lane lane = find_lane(work.lane);
    if (rounds * kLaneSteps > 1) tile = load_tile<In>(tensor, tensor.input, work, lane);
    if constexpr (kLaneSteps > 1) rotation = find_rotation(p, tensor, work, lane);
    const Tile<Weight> weights = load_weights<Weight>(tensor, norm, work, lane);
#pragma unroll
    for (int j = 0; j < kHeads; ++j) {
      if (!has_head(tensor, work, j)) break;
      const auto result = finish<Out>(to, tile.head[j], tensor.rotate != 0, [&] {
        const Values x = decode(tile.head[j]);
        if (!tensor.rotate) return x;
        const Values normalised = multiply(x, inverse_rms(n, norm, squares[j]));
        return rotate(p, work, lane, head_of(tensor, work, j), rotation,
                      multiply(normalised, weights_of(n, norm, weights, j)));
      });
      store_head(tensor, to, work, lane, j, result);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kMaxBlockSize)
    rope(const __grid_constant__ Params p, const __grid_constant__ NormParams n) {
  Work work = find_work(p.geometry, p.geometry.groups, blockIdx.x * blockDim.x + threadIdx.x);
  const u32 tensor = find_tensor(p.geometry.first_group, work.head);
  work.head -= p.geometry.first_group[tensor];
  // Where types differ, a tensor's groups are padded to whole warps, which then do not diverge.
  work.live = work.live && work.head < p.tensors[tensor].groups;
  if (!fetch_parameters(p, tensor)) return;
  wait_for_previous_kernel();
  dispatch(TensorTypes{}, tensor, p, n, tensor, work);
}
