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

template <class T, class Type> DEVICE auto decode(const Job<T>& job, const Tile<Type>& tile) {
  if constexpr (kSumHeads) {
    return add_members(job, tile);
  } else {
    return tile;
  }
}
