// ---- Who does what. A thread owns one lane, a few channels, in each of kHeads heads of a token,
// and so needs one set of coefficients for all of them.

constexpr int kValues = kParts * kWidth;  // Channels of a lane.
constexpr int kPairs = kValues / 2;

DEVICE u32 divide(u32 n, const Divisor& divisor) {
  return (__umulhi(n, divisor.multiplier) + n) >> divisor.shift;
}

struct Work {
  bool live;  // False for threads past the last token.
  u32 sample, token;
  u32 head;  // The first of the thread's heads.
  u32 lane;
};

DEVICE Work find_work(const Geometry& g, const Divisor& groups, u32 thread) {
  const u32 team = divide(thread, g.lanes);
  const u32 column = team >> g.tile_shift;
  const u32 tile = divide(column, groups);
  const u32 in_launch = (tile << g.tile_shift) + (team - (column << g.tile_shift));
  const u32 index = g.first_token + in_launch;
  const u32 outer = divide(index, g.inner);
  const u32 inner = index - outer * g.inner.value;
  return {in_launch < g.tokens, g.first_sample + (g.batch_is_inner ? inner : outer),
          g.batch_is_inner ? outer : inner, column - tile * groups.value,
          thread - team * g.lanes.value};
}

// The last tensor whose entry in `first` is at most `index`.
DEVICE u32 find_tensor(const u32* first, u32 index) {
  u32 tensor = 0;
#pragma unroll
  for (int i = 1; i < kTensorPlaces; ++i) tensor += index >= first[i] ? 1 : 0;
  return tensor;
}

// Always true, since tile_shift is small, but the compiler cannot know. Branching on it brings each
// 64-byte line of the parameters into the constant cache while the previous kernel still runs.
DEVICE bool fetch_parameters(const Params& p, u32 tensor) {
  const u32* words = reinterpret_cast<const u32*>(&p);
  const u32* own = reinterpret_cast<const u32*>(&p.tensors[tensor]);
  u32 all = p.geometry.tile_shift & own[0] & own[12] & own[24];
#pragma unroll
  for (u32 i = 16; i < (sizeof p - sizeof p.tensors - sizeof p.grids) / 4; i += 16) all &= words[i];
  return all != ~0U;
}

// Calls the kernel's `process` with the tensor's entry of TensorTypes. The last entry serves all
// further tensors.
template <class First, class... Rest, class... Arguments>
DEVICE void dispatch(TypeList<First, Rest...> /*list*/, u32 tensor, const Arguments&... arguments) {
  if constexpr (sizeof...(Rest) > 0) {
    if (tensor > 0) return dispatch(TypeList<Rest...>{}, tensor - 1, arguments...);
  }
  process(First{}, arguments...);
}

struct Lane {
  bool rotary;
  int pair;     // The first of its pairs.
  int channel;  // Where its first part starts.
  int gap;      // Channels from there to its second part.
  bool has[kParts];
};

// Rotary lanes come first. The others share out the channels before and after the window.
DEVICE Lane find_lane(u32 index) {
  const int i = static_cast<int>(index);
  Lane lane;
  lane.rotary = (kRotaryLanes == kLanes && kLanes == kLaneThreads) || i < kRotaryLanes;
  lane.pair = i * kPairs;
  int copied[kParts];
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const int nth = (i - kRotaryLanes + part * (kLanes - kRotaryLanes)) * kWidth;
    lane.has[part] = lane.rotary || (i < kLanes && nth < kHeadDim - kRotaryDim);
    copied[part] = nth < kRotaryOffset ? nth : nth + kRotaryDim;
  }
  const bool copies = kRotaryDim < kHeadDim && !lane.rotary;
  lane.channel = copies ? copied[0] : kRotaryOffset + i * (kInterleaved ? kValues : kWidth);
  lane.gap = copies ? copied[kParts - 1] - copied[0] : (kInterleaved ? 1 : kRotaryDim / 2);
  return lane;
}
