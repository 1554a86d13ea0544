#pragma once

#include "basics.cuh"

// Axes take turns. Once an axis has had its share of pairs, its turns go to axis 0.
template <class T> DEVICE T on_axis_of(int pair, const T* by_axis) {
  T chosen = by_axis[0];
#pragma unroll
  for (int a = 1; a < kAxes; ++a) {
    const T candidate = by_axis[a];  // Read on every path, so that the array stays in registers.
    const bool its_turn = static_cast<u32>(pair) % kAxes == static_cast<u32>(a);
    // With ?: in the place of this branch, NVRTC chooses between addresses in local memory.
    if (its_turn & (pair < kAxes * split(a))) chosen = candidate;
  }
  return chosen;
}
