#pragma once

#include "schedules/work.cuh"
#include "memory.cuh"
#include "types/types.cuh"

struct Values {
  float at[kValues];
};

template <class Type> struct Slice { Packed<Type, kWidth> part[kParts]; };

template <class Type> struct Tile {
  Slice<Type> head[kHeads];

  DEVICE Values operator[](int j) const {
    Values x;
    UNROLL(i, kValues) x.at[i] = Type::get(head[j].part[i / kWidth].word, i % kWidth);
    return x;
  }
};

// Returns the function from a head j, a part and one of its `fan` members to their address.
template <class Type, class T>
DEVICE auto addresses(const Job<T>& job, const ViewParams& view, u32 fan) {
  const i64 channel = kWidth == 1 ? view.channel : Type::kBytes, gap = job.channels.gap * channel;
  const i64 row = job.sample * view.batch + job.token * view.token + job.channels.first * channel;
  if constexpr (kGrouped) {
    char* const start = view.data + row;
    const u32 head = job.head * fan, heads_apart = job.tensor.groups * fan;
    return [=, &view](int j, int part, u32 member) {
      const u32 index = head + j * heads_apart + member;
      const u32 group = divide(index, view.members);
      return start + (group * view.group + (index - group * view.members.value) * view.head) +
             part * gap;
    };
  } else {
    const i64 next = view.head, step = settled(job.tensor.groups * fan * next);
    char* heads[kHeads] = {settled(view.data + (row + job.head * fan * next))};
    UNROLL(j, kHeads - 1)  // Across a barrier, the forward has no registers for all of them.
      heads[j + 1] = kTokenTeam && !kBackward ? heads[j] + step : settled(heads[j] + step);
    // Unless this sum is settled too, NVRTC may split a wide store into words.
    return
        [=](int j, int part, u32 member) { return settled(heads[j] + member * next + part * gap); };
  }
}
