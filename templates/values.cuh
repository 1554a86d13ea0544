#pragma once

#include "tiles.cuh"

// ---- Arithmetic on a lane's values

DEVICE Values multiply(Values a, const Values& b) {
  UNROLL(i, kValues) a.at[i] *= b.at[i];
  return a;
}

DEVICE Values multiply(Values a, float factor) {
#pragma unroll
  for (float& value : a.at) value *= factor;
  return a;
}

DEVICE Values add_products(const Values& a, const Values& b, Values sum) {
  UNROLL(i, kValues) sum.at[i] = fmaf(a.at[i], b.at[i], sum.at[i]);
  return sum;
}

DEVICE float dot(const Values& a, const Values& b) {
  float sum = 0.0F;
  UNROLL(i, kValues) sum = fmaf(a.at[i], b.at[i], sum);
  return sum;
}

// A barrier for the compiler: it must compute these words before here, and decode them anew after.
template <class Type> DEVICE Slice<Type> pinned(Slice<Type> slice) {
  UNROLL(part, kParts) {
#pragma unroll
    for (u32& word : slice.part[part].word) asm volatile("" : "+r"(word));
  }
  return slice;
}

// Decoded values take twice the registers, so a tile stays packed across a block's barrier.
template <class Type> DEVICE Tile<Type> kept_packed(Tile<Type> tile) {
  if (kTokenTeam) {
    UNROLL(j, kHeads) tile.head[j] = pinned(tile.head[j]);
  }
  return tile;
}
