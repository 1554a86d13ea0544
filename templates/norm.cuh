// ---- RMSNorm. The kLaneThreads threads of a head lie in one warp; across heads, one block has a
// whole token of one tensor. Sums go by channel, lane and head in an order that no knob changes.
// Every thread takes part in every shuffle and barrier, so none returns early.

#ifdef __CUDA_ARCH__
DEVICE float* shared_memory() {
  extern __shared__ __align__(16) float floats[];
  return floats;
}
#endif

// A thread has one tile, which stays in registers between the two passes of a norm. It has several,
// and reads them twice, where a head has more lanes than a warp, or a token more heads than a
// block. Only the kernel with one head per thread takes on the second case.
constexpr int kLaneSteps = (kLanes + kLaneThreads - 1) / kLaneThreads;
constexpr bool kManyRounds = kAcrossHeads && kHeads == 1;

DEVICE Work tile_of(const TensorParams& tensor, Work work, u32 round, int step) {
  work.head += round * kHeads * tensor.groups;
  work.lane += step * kLaneThreads;
  return work;
}

template <int kThreads>
DEVICE float sum_over(float value) {
#pragma unroll
  for (int distance = kThreads / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffffU, value, distance);
  }
  return value;
}

DEVICE Values multiply(Values a, const Values& b) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) a.at[i] *= b.at[i];
  return a;
}

DEVICE Values multiply(Values a, float factor) {
#pragma unroll
  for (float& value : a.at) value *= factor;
  return a;
}

DEVICE float add_products(const Values& a, const Values& b, float sum) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) sum = fmaf(a.at[i], b.at[i], sum);
  return sum;
}

DEVICE float inverse_rms(const NormParams& n, const NormTensorParams& norm, float squares) {
  return rsqrtf(fmaf(squares, norm.inverse_length, n.epsilon));
}

template <class T>
DEVICE Tile<T> load_weights(const TensorParams& tensor, const NormTensorParams& norm,
                            const Work& work, const Lane& lane) {
  Tile<T> weights{};
  const u32 step = tensor.groups * (kHeadDim * T::kBytes);
  const u32 first = ((kAcrossHeads ? work.head * kHeadDim : 0) + lane.channel) * T::kBytes;
  if (!norm.weight) return weights;
#pragma unroll
  for (int j = 0; j < (kAcrossHeads ? kHeads : 1); ++j) {
    // A thread reads the first head's weights for a head that it lacks.
    const u32 offset = has_head(tensor, work, j) ? first + j * step : lane.channel * T::kBytes;
    load_slice<T, Evict::normally>(norm.weight + offset, lane.gap * T::kBytes, lane,
                                   weights.head[j]);
  }
  return weights;
}

template <class T>
DEVICE Values weights_of(const NormParams& n, const NormTensorParams& norm, const Tile<T>& weights,
                         int j) {
  const Slice<T>& slice = weights.head[kAcrossHeads ? j : 0];
  const float offset = norm.weight ? n.weight_offset : 1.0F;
  Values values;
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    values.at[i] = static_cast<float>(slice.part[i / kWidth][i % kWidth] + offset);
  }
  return values;
}
