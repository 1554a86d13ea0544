// ---- Tensors

// What a lane holds of one head.
template <class T>
struct Slice {
  Packed<T, kWidth> part[kParts];
};

template <class T>
struct Tile {
  Slice<T> head[kHeads];
};

struct Values {
  float at[kValues];
};

template <class T>
DEVICE Values decode(const Slice<T>& slice) {
  Values values;
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    values.at[i] = static_cast<float>(slice.part[i / kWidth][i % kWidth]);
  }
  return values;
}

// The j-th of a thread's heads, and whether there is such a head.
DEVICE u32 head_of(const TensorParams& tensor, const Work& work, int j) {
  return work.head + j * tensor.groups;
}

DEVICE bool has_head(const TensorParams& tensor, const Work& work, int j) {
  return work.live && head_of(tensor, work, j) < tensor.heads;
}

DEVICE i64 token_offset(const ViewParams& view, u32 sample, u32 token) {
  return sample * view.batch + token * view.token;
}

// Walks through a thread's heads of one view. A view with `fan` times the heads has that many
// members for each.
template <class T>
struct Cursor {
  const ViewParams& view;
  char* start;
  i64 gap, step;
  u32 head, heads_apart;

  DEVICE Cursor(const ViewParams& walked, i64 token, const TensorParams& tensor, const Work& work,
                const Lane& lane, u32 fan)
      : view(walked), head(work.head * fan), heads_apart(tensor.groups * fan) {
    const i64 channel = kWidth == 1 ? view.channel : T::kBytes;
    start = view.data + (token + lane.channel * channel + (kGrouped ? 0 : head * view.head));
    gap = lane.gap * channel;
    step = heads_apart * view.head;
  }

  DEVICE char* at(int j, u32 member) const {
    if constexpr (kGrouped) {
      const u32 index = head + j * heads_apart + member;
      const u32 group = divide(index, view.members);
      return start + (group * view.group + (index - group * view.members.value) * view.head);
    } else {
      return start + (j * step + member * view.head);
    }
  }
};

template <class T, Evict kEvict>
DEVICE void load_slice(const char* address, i64 gap, const Lane& lane, Slice<T>& slice) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (lane.has[part]) slice.part[part] = load<T, kWidth, kEvict>(address + part * gap);
  }
}

// What does not exist reads as zero. Where heads are summed, `member` picks one of each sum.
template <class T>
DEVICE Tile<T> load_tile(const TensorParams& tensor, const ViewParams& view, const Work& work,
                         const Lane& lane, u32 member = 0) {
  const Cursor<T> from(view, token_offset(view, work.sample, work.token), tensor, work, lane,
                       kSumHeads ? tensor.fan : 1);
  Tile<T> tile{};
#pragma unroll
  for (int j = 0; j < kHeads; ++j) {
    if (!has_head(tensor, work, j)) continue;
    load_slice<T, kStreamLoads ? Evict::first : Evict::normally>(from.at(j, member), from.gap, lane,
                                                                 tile.head[j]);
  }
  return tile;
}

// Where a token's output goes.
struct Destination {
  bool exists;
  i64 offset;
  float factor;
};

template <class Out>
DEVICE Destination find_destination(const Params& p, const TensorParams& tensor, const Work& work) {
  Destination to{true, token_offset(tensor.output, work.sample, work.token), 1.0F};
  if constexpr (kIndexedRows) {
    if (tensor.indexed && work.live) {
      const i64 row = load_index(p.rows, work.sample, work.token);
      to.exists = static_cast<u64>(row) < tensor.capacity;
      const u32 inside = to.exists ? static_cast<u32>(row) : 0;
      const u32 page = divide(inside, tensor.page);
      to.offset = token_offset(tensor.output, page, inside - page * tensor.page.value);
    }
  }
  if constexpr (Out::kBytes == 1) {
    to.factor = 1.0F / (tensor.scale * (tensor.scale_address ? *tensor.scale_address : 1.0F));
  }
  return to;
}

// Rounds what `compute` returns. Unless `changed`, an output of the input's type gets the bits of
// `original` instead, NaN payloads too.
template <class Out, class In, class Compute>
DEVICE Slice<Out> finish(const Destination& to, const Slice<In>& original, bool changed,
                         const Compute& compute) {
  if constexpr (kSameType<In, Out>) {
    if (!changed) return original;
  }
  Values values = compute();
  if constexpr (Out::kBytes == 1) {
#pragma unroll
    for (float& value : values.at) value *= to.factor;
  }
  Slice<Out> slice;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    slice.part[part] = encode<Out, kWidth>(values.at + part * kWidth);
  }
  return slice;
}

template <class T>
DEVICE void store_head(const TensorParams& tensor, const Destination& to, const Work& work,
                       const Lane& lane, int j, const Slice<T>& slice) {
  const u32 copies = kRepeatHeads ? tensor.fan : 1;
  const Cursor<T> target(tensor.output, to.offset, tensor, work, lane, copies);
#pragma unroll 1
  for (u32 copy = 0; copy < copies && to.exists; ++copy) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (!lane.has[part]) continue;
      store<kStreamStores>(target.at(j, copy) + part * target.gap, slice.part[part]);
    }
  }
}
