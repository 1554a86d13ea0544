#pragma once

#include "checks/moves.cuh"
#include "checks/positions.cuh"
#include "checks/slots.cuh"
#include "schedules/overlap.cuh"

// Thread `nth` takes that token of the launch's samples, and that bound of packed sequences.
DEVICE Miss find_miss(const Params& p, u32 nth) {
  if constexpr (kPacked) {
    const Miss miss = nth <= p.positions.sequences ? check_cu_seqlens(p, nth) : Miss{};
    if (miss.text) return miss;
  }
  if (nth >= p.check.tokens) return {};
  if constexpr (kShift) {
    return check_move(shift_params(p), nth);
  } else {
    const u32 sample = p.first_sample + nth / p.positions.length, token = nth % p.positions.length;
    if constexpr (kGrid) {
      const Miss miss = token == 0 && p.positions.indices.data ? check_grid(p, sample) : Miss{};
      if (miss.text) return miss;
    }
    const Miss position = kHasRows ? check_position(p, sample, token) : Miss{};
    if constexpr (kIndexedRows) {
      if (const u32 own = token - p.check.first_slot; own < p.check.slots) {
        Place place;
        const Slots slots{"slots", p.rows, p.check.cache_pages, p.check.page_rows};
        const Miss miss = check_slot(p, slots, sample, own, place);
        if (place.padding || miss.text) return miss;
      }
    }
    return position;
  }
}

DEVICE void check_indices([[maybe_unused]] const Params& p) {
  if constexpr (kChecksIndices) {
    wait_for_previous_kernel(p.early_trigger);
    const u32 nth = (kShift ? blockIdx.x : gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x;
    if (const Miss miss = find_miss(p, nth); miss.text) stop(miss);
  }
}
