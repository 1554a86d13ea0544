// ---- The kernels. With g the output's gradient, u = g rotated back, and r = 1 / rms(x):
//   dx = r (u w - x r^2 mean(u w x))        dw = the sum over tokens of u x r
// A block works through a fixed list of tokens and adds to sums of its own, with no atomics, so dw
// has the same bits on every run.

// Adds a lane's values, times `factor`, to its own elements of `sums`.
DEVICE void accumulate(float* sums, const Lane& lane, const Values& values, float factor) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (!lane.has[part]) continue;
    char* address = reinterpret_cast<char*>(sums + lane.channel + part * lane.gap);
    const auto before = load<Fp32, kWidth>(address);
    float after[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      after[i] = fmaf(values.at[part * kWidth + i], factor, before[i]);
    }
    store(address, encode<Fp32, kWidth>(after));
  }
}

// The kernel for any number of heads keeps a block's sums of dw in the workspace itself.
constexpr bool kSumsAreShared = !kManyRounds;

// No knob of this kernel is tuned, so across heads a thread may add up its own heads first.
constexpr int kSums = kAcrossHeads ? 1 : kHeads;

// The threads that share one norm, and one copy of the block's sums of dw. Across heads they are
// whole warps.
DEVICE u32 team_size(const TensorParams& tensor) {
  return (kAcrossHeads ? tensor.groups : 1) * kLaneThreads;
}

// Successive jobs use the two halves of the scratch in turn, which saves a second barrier.
DEVICE void complete_sums(const TensorParams& tensor, const Work& work, float* squares,
                          float* products, u32 parity) {
  constexpr int kTogether = kAcrossHeads ? 32 : kLaneThreads;
#pragma unroll
  for (int j = 0; j < kSums; ++j) {
    squares[j] = sum_over<kTogether>(squares[j]);
    products[j] = sum_over<kTogether>(products[j]);
  }
  if constexpr (kAcrossHeads) {
    float* const by_warp = shared_memory() + parity * (kWarpSumFloats / 2);
    if (threadIdx.x % 32 == 0) {
      by_warp[threadIdx.x / 32 * 2] = squares[0];
      by_warp[threadIdx.x / 32 * 2 + 1] = products[0];
    }
    __syncthreads();
    squares[0] = products[0] = 0.0F;
    const u32 first = (threadIdx.x - work.head * kLaneThreads - work.lane) / 32;
#pragma unroll 1
    for (u32 warp = first; warp < first + team_size(tensor) / 32; ++warp) {
      squares[0] += by_warp[2 * warp];
      products[0] += by_warp[2 * warp + 1];
    }
  }
}

// What the second pass needs of one tile.
template <class Out>
struct Terms {
  Tile<Out> x;
  Values uw[kHeads], ux[kHeads];
};

template <class In, class Out, class Weight>
DEVICE Terms<Out> find_terms(const Params& p, const NormParams& n, const ViewParams& saved,
                             u32 index, const Work& work) {
  const TensorParams& tensor = p.tensors[index];
  const NormTensorParams& norm = n.tensors[index];
  const Lane lane = find_lane(work.lane);
  const Tile<In> gradients = load_tile<In>(tensor, tensor.input, work, lane);
  Terms<Out> terms;
  terms.x = load_tile<Out>(tensor, saved, work, lane);
  if constexpr (kAcrossHeads) {  // Per head, the registers that this takes cost more than it gains.
    look_ahead<In>(p, tensor, tensor.input, work);
    look_ahead<Out>(p, tensor, saved, work);
  }
  const Tile<Weight> weights = load_weights<Weight>(tensor, norm, work, lane);
  Rotation rotation = find_rotation(p, tensor, work, lane);
#pragma unroll
  for (int j = 0; j < kHeads; ++j) {
    const u32 head = has_head(tensor, work, j) ? head_of(tensor, work, j) : 0;
    const Values u = rotate(p, work, lane, head, rotation, decode(gradients.head[j]));
    terms.uw[j] = multiply(u, weights_of(n, norm, weights, j));
    terms.ux[j] = multiply(u, decode(terms.x.head[j]));
  }
  return terms;
}

template <class In, class Out, class Weight>
DEVICE void backpropagate(const Params& p, const NormParams& n, const BackwardTensorParams& back,
                          u32 index, const Work& first, float* weight_sums, u32 parity) {
  const TensorParams& tensor = p.tensors[index];
  const NormTensorParams& norm = n.tensors[index];
  const u32 rounds = kManyRounds ? norm.rounds : 1;

  Terms<Out> terms{};
  float squares[kSums] = {};
  float products[kSums] = {};
#pragma unroll 1
  for (u32 turn = 0; turn < rounds * kLaneSteps; ++turn) {
    const Work work = tile_of(tensor, first, turn / kLaneSteps, turn % kLaneSteps);
    terms = find_terms<In, Out, Weight>(p, n, back.saved, index, work);
#pragma unroll
    for (int j = 0; j < kHeads; ++j) {
      const Values x = decode(terms.x.head[j]);
      squares[j % kSums] += add_products(x, x, 0.0F);
      products[j % kSums] += add_products(terms.uw[j], x, 0.0F);
    }
  }
  complete_sums(tensor, first, squares, products, parity);

  const Destination to = find_destination<Out>(p, tensor, first);
#pragma unroll 1
  for (u32 turn = 0; turn < rounds * kLaneSteps; ++turn) {
    const Work work = tile_of(tensor, first, turn / kLaneSteps, turn % kLaneSteps);
    const Lane lane = find_lane(work.lane);
    if (rounds * kLaneSteps > 1) terms = find_terms<In, Out, Weight>(p, n, back.saved, index, work);
#pragma unroll
    for (int j = 0; j < kHeads; ++j) {
      if (!has_head(tensor, work, j)) break;
      const float r = inverse_rms(n, norm, squares[j % kSums]);
      const float pull = -products[j % kSums] * norm.inverse_length * r * r;
      const auto result = finish<Out>(to, terms.x.head[j], true, [&] {
        Values dx = decode(terms.x.head[j]);
#pragma unroll
        for (int i = 0; i < kValues; ++i) dx.at[i] = r * fmaf(dx.at[i], pull, terms.uw[j].at[i]);
        return dx;
      });
      store_head(tensor, to, work, lane, j, result);
      const u32 start = kAcrossHeads ? head_of(tensor, work, j) * kHeadDim : 0;
      if (back.partials) accumulate(weight_sums + start, lane, terms.ux[j], r);
    }
  }
}

// The gradient of a tensor that was only copied.
template <class In, class Out>
DEVICE void pass_on(const Params& p, u32 index, const Work& first) {
  const TensorParams& tensor = p.tensors[index];
  const Destination to = find_destination<Out>(p, tensor, first);
#pragma unroll 1
  for (u32 turn = 0; has_head(tensor, tile_of(tensor, first, turn / kLaneSteps, 0), 0); ++turn) {
    const Work work = tile_of(tensor, first, turn / kLaneSteps, turn % kLaneSteps);
    const Lane lane = find_lane(work.lane);
    const Tile<In> tile = load_tile<In>(tensor, tensor.input, work, lane);
    look_ahead<In>(p, tensor, tensor.input, work);
#pragma unroll
    for (int j = 0; j < kHeads; ++j) {
      if (!has_head(tensor, work, j)) break;
      store_head(tensor, to, work, lane, j,
                 finish<Out>(to, tile.head[j], false, [&] { return decode(tile.head[j]); }));
    }
  }
}

template <class In, class Out, class Weight>
DEVICE void process(Types<In, Out, Weight> /*types*/, const Params& p, const NormParams& n,
                    const BackwardTensorParams& back, u32 tensor, u32 block, float* weight_sums) {
  u32 parity = 0;
#pragma unroll 1
  for (u32 job = block; job < back.jobs; job += back.blocks, parity ^= 1) {
    const Work work = find_work(p.geometry, back.groups, job * blockDim.x + threadIdx.x);
    if (p.tensors[tensor].rotate) {
      backpropagate<In, Out, Weight>(p, n, back, tensor, work, weight_sums, parity);
    } else {
      pass_on<In, Out>(p, tensor, work);
    }
  }
}

// Per head, three blocks to a multiprocessor were worth the registers that they cost.
extern "C" __global__ void __launch_bounds__(kAcrossHeads ? kMaxBlockSize : kBackwardBlockSize,
                                             kAcrossHeads ? 1 : 3)
    rope(const __grid_constant__ Params p, const __grid_constant__ NormParams n,
         const __grid_constant__ BackwardParams b) {
  const u32 tensor = find_tensor(b.first_block, blockIdx.x);
  const BackwardTensorParams& back = b.tensors[tensor];
  const u32 block = blockIdx.x - b.first_block[tensor];
  // Shared memory can be cleared while the previous kernel still runs.
  if constexpr (!kSumsAreShared) wait_for_previous_kernel();

  const u32 team = team_size(p.tensors[tensor]);
  const u32 copies = blockDim.x / team;
  float* const partials =
      back.partials ? back.partials + static_cast<u64>(block) * back.pitch : nullptr;
  float* const sums = kSumsAreShared ? shared_memory() + kWarpSumFloats : partials;
  if (partials && (kSumsAreShared || !b.continues)) {
    for (u32 i = threadIdx.x; i < copies * back.length; i += blockDim.x) sums[i] = 0.0F;
  }
  __syncthreads();
  if (!fetch_parameters(p, tensor)) return;
  if constexpr (kSumsAreShared) wait_for_previous_kernel();

  float* const own_sums = sums + threadIdx.x / team * back.length;
  dispatch(TensorTypes{}, tensor, p, n, back, tensor, block, own_sums);

  __syncthreads();
  if (!partials || !kSumsAreShared) return;
  for (u32 i = threadIdx.x; i < back.length; i += blockDim.x) {
    float total = b.continues ? partials[i] : 0.0F;
    for (u32 copy = 0; copy < copies; ++copy) total += sums[copy * back.length + i];
    partials[i] = total;
  }
}

template <class In, class Out, class Weight>
DEVICE void process(Types<In, Out, Weight> /*types*/, char* weight_gradient, u32 column,
                    float total) {
  store(weight_gradient + column * Weight::kBytes, encode<Weight, 1>(&total));
}

// Runs after the last launch of `rope`, and adds up the blocks' sums.
extern "C" __global__ void __launch_bounds__(kSummingColumns* kSummingRows)
    rope_weight_gradient(const __grid_constant__ BackwardParams b) {
  const u32 tensor = find_tensor(b.first_summing_block, blockIdx.x);
  const BackwardTensorParams& back = b.tensors[tensor];
  const u32 column = (blockIdx.x - b.first_summing_block[tensor]) * kSummingColumns +
                     threadIdx.x % kSummingColumns;
  wait_for_previous_kernel();

  float total = 0.0F;
  if (column < back.length) {
#pragma unroll 8
    for (u32 row = threadIdx.x / kSummingColumns; row < back.blocks; row += kSummingRows) {
      total += back.partials[static_cast<u64>(row) * back.pitch + column];
    }
  }
  shared_memory()[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= kSummingColumns || column >= back.length) return;
  for (u32 row = 1; row < kSummingRows; ++row) {
    total += shared_memory()[row * kSummingColumns + threadIdx.x];
  }
  dispatch(TensorTypes{}, tensor, back.weight_gradient, column, total);
}
