#pragma once

#include "stages/load.cuh"

struct HeadValues {
  Values head[kHeads];

  DEVICE Values operator[](int j) const { return head[j]; }
};

// Where output heads are sums of input heads. The tile holds the first member of each sum.
template <class T, class Type>
DEVICE HeadValues add_members(const Job<T>& job, const Tile<Type>& tile) {
#pragma unroll 1
  for (u32 member = 1; member < job.tensor.fan; ++member) {
    prefetch_heads<Type>(job, job.tensor.input, member);
  }
  HeadValues sums;
  UNROLL(j, kHeads) sums.head[j] = tile[j];
#pragma unroll 1
  for (u32 member = 1; member < job.tensor.fan; ++member) {
    const Tile<Type> more = load_tile<Type>(job, job.tensor.input, member);
    UNROLL(j, kHeads) {
      const Values addend = more[j];
      UNROLL(i, kValues) sums.head[j].at[i] += addend.at[i];
    }
  }
  return sums;
}

// A thread's heads: the words in memory, and what gives the values of head j.
template <class T, class Heads> struct Input {
  Tile<typename T::Input> tile;
  Heads heads;
};

template <class T> DEVICE auto load_heads(const Job<T>& job) {
  const auto tile = load_input(job);
  if constexpr (kSumHeads) {
    return Input<T, HeadValues>{tile, add_members(job, tile)};
  } else {
    return Input<T, Tile<typename T::Input>>{tile, tile};
  }
}
