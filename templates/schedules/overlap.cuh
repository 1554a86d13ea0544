#pragma once

#include "basics.cuh"

// From sm_90 on a kernel may start while the one before it drains, so before this call it may only
// prefetch into L2. The trigger lets the next one start before our stores, which it must wait for.
DEVICE void wait_for_previous_kernel([[maybe_unused]] u32 early_trigger) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (early_trigger) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Keeps memory busy while the first blocks find their work.
DEVICE void prefetch_start([[maybe_unused]] const Params& p) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x != 0 || blockIdx.x >= p.start_pieces) return;
  const char* const piece = p.start + blockIdx.x * kStartPieceBytes;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(piece), "n"(kStartPieceBytes));
#endif
}

// Always true, since tile_shift is small, but the compiler cannot know. Branching on it brings each
// 64-byte line of the parameters into the constant cache before the wait: 8% of a decode step.
DEVICE bool fetch_parameters(const Params& p, const Section& section, u32 tensor) {
  const u32* words = reinterpret_cast<const u32*>(&p);
  const u32* own = reinterpret_cast<const u32*>(&p.tensors[tensor]);
  u32 all = section.tile_shift & section.end_sample & own[0] & own[16] & own[32];
  UNROLL(i, int{sizeof p.table + sizeof p.positions + sizeof p.rows} / 64 + 1) all &= words[16 * i];
  return all != ~0U;
}
