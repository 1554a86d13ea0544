// ---- The kernels. With g the output's gradient, u = g rotated back, and r = 1 / rms(x):
//   dx = r (u w - x r^2 mean(u w x))        dw = the sum over tokens of u x r
// A block works through a fixed list of tokens and adds to sums of its own, with no atomics, so dw
// has the same bits on every run.

// Adds a lane's values to its own elements of `sums`.
DEVICE void accumulate(float* sums, const Lane& lane, const Values& values) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (!lane.has[part]) continue;
    char* address = reinterpret_cast<char*>(sums + lane.channel + part * lane.gap);
    const auto before = load<Fp32, kWidth>(address);
    float after[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) after[i] = before[i] + values.at[part * kWidth + i];
    store(address, encode<Fp32, kWidth>(after));
  }
}

template <class In, class Out, class Weight>
DEVICE void backpropagate(const Params& p, const NormParams& n, const ViewParams& saved, u32 index,
                          const Work& first, float* weight_sums) {
  const TensorParams& tensor = p.tensors[index];
  const NormTensorParams& norm = n.tensors[index];
  const u32 rounds = kAcrossHeads ? norm.rounds : 1;

  Tile<In> gradients{};
  Tile<Out> inputs{};
  Tile<Weight> weights{};
  Rotation rotation{};
  const auto load_all = [&](const Work& work, const Lane& lane) {
    gradients = load_tile<In>(tensor, tensor.input, work, lane);
    if (tensor.rotate) inputs = load_tile<Out>(tensor, saved, work, lane);
    weights = load_weights<Weight>(tensor, norm, work, lane);
  };

  float squares[kHeads] = {};
  float products[kHeads] = {};
  float* const squares_by_head = shared_memory();
  float* const products_by_head = shared_memory() + (kAcrossHeads ? tensor.heads : 0);
#pragma unroll 1
  for (u32 round = 0; round < rounds; ++round) {
#pragma unroll 1
    for (int step = 0; step < kLaneSteps; ++step) {
      const Work work = tile_of(tensor, first, round, step);
      const Lane lane = find_lane(work.lane);
      load_all(work, lane);
      if (kLaneSteps > 1 || round == 0) rotation = find_rotation(p, tensor, work, lane);
#pragma unroll
      for (int j = 0; j < kHeads; ++j) {
        const Values x = decode(inputs.head[j]);
        const u32 head = has_head(tensor, work, j) ? head_of(tensor, work, j) : 0;
        const Values u = rotate(p, work, lane, head, rotation, decode(gradients.head[j]));
        squares[j] = add_products(x, x, step == 0 ? 0.0F : squares[j]);
        products[j] = add_products(multiply(u, weights_of(n, norm, weights, j)), x,
                                   step == 0 ? 0.0F : products[j]);
      }
    }
    sum_lanes(tensor, tile_of(tensor, first, round, 0), squares, squares_by_head);
    sum_lanes(tensor, tile_of(tensor, first, round, 0), products, products_by_head);
  }
  if constexpr (kAcrossHeads) {
    __syncthreads();
    sum_heads(tensor, squares_by_head, squares);
    sum_heads(tensor, products_by_head, products);
    __syncthreads();  // The next token writes the same places.
  }

  const Destination to = find_destination<Out>(p, tensor, first);
#pragma unroll 1
  for (u32 turn = 0; turn < rounds * kLaneSteps; ++turn) {
    const Work work = tile_of(tensor, first, turn / kLaneSteps, turn % kLaneSteps);
    const Lane lane = find_lane(work.lane);
    if (rounds * kLaneSteps > 1) load_all(work, lane);
    if constexpr (kLaneSteps > 1) rotation = find_rotation(p, tensor, work, lane);
    Values weight_gradient{};
#pragma unroll
    for (int j = 0; j < kHeads; ++j) {
      if (!has_head(tensor, work, j)) break;
      const u32 head = head_of(tensor, work, j);
      const auto result = finish<Out>(to, gradients.head[j], tensor.rotate != 0, [&] {
        Values u = decode(gradients.head[j]);
        if (!tensor.rotate) return u;
        u = rotate(p, work, lane, head, rotation, u);
        const float r = inverse_rms(n, norm, squares[j]);
        const float mean = products[j] * norm.inverse_length * r;
        const Values normalised = multiply(decode(inputs.head[j]), r);
        const Values w = weights_of(n, norm, weights, j);
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          float& sum = weight_gradient.at[i];
          sum = fmaf(u.at[i], normalised.at[i], kAcrossHeads ? 0.0F : sum);
          u.at[i] = r * fmaf(-normalised.at[i], mean, u.at[i] * w.at[i]);
        }
        return u;
      });
      store_head(tensor, to, work, lane, j, result);
      if (kAcrossHeads && weight_sums)
        accumulate(weight_sums + head * kHeadDim, lane, weight_gradient);
    }
    if (!kAcrossHeads && weight_sums) accumulate(weight_sums, lane, weight_gradient);
  }
}

template <class In, class Out, class Weight>
DEVICE void process(Types<In, Out, Weight> /*types*/, const Params& p, const NormParams& n,
                    const BackwardTensorParams& back, u32 tensor, u32 block, float* weight_sums) {
#pragma unroll 1
  for (u32 job = block; job < back.jobs; job += back.blocks) {
    const Work work = find_work(p.geometry, back.groups, job * blockDim.x + threadIdx.x);
    backpropagate<In, Out, Weight>(p, n, back.saved, tensor, work, weight_sums);
  }
}

extern "C" __global__ void __launch_bounds__(kMaxBlockSize)
    rope(const __grid_constant__ Params p, const __grid_constant__ NormParams n,
         const __grid_constant__ BackwardParams b) {
  const u32 tensor = find_tensor(b.first_block, blockIdx.x);
  const BackwardTensorParams& back = b.tensors[tensor];
  const u32 block = blockIdx.x - b.first_block[tensor];
  wait_for_previous_kernel();

  // Per head, the threads of each head in the block have sums of their own.
  const u32 copies = kAcrossHeads ? 1 : blockDim.x / kLaneThreads;
  const bool in_shared = b.sums_offset != ~0U;
  float* const partials =
      back.partials ? back.partials + static_cast<u64>(block) * back.pitch : nullptr;
  float* const sums = partials && in_shared ? shared_memory() + b.sums_offset : partials;
  if (sums && (in_shared || !b.continues)) {
    for (u32 i = threadIdx.x; i < copies * back.length; i += blockDim.x) sums[i] = 0.0F;
  }
  __syncthreads();

  float* const own_sums =
      sums && !kAcrossHeads ? sums + threadIdx.x / kLaneThreads * kHeadDim : sums;
  dispatch(TensorTypes{}, tensor, p, n, back, tensor, block, own_sums);

  __syncthreads();
  if (!sums || !in_shared) return;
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
