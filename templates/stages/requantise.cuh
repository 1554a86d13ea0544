#pragma once

#include "stages/gather.cuh"
#include "stages/store.cuh"

// ---- The scales of keys that are shifted. A given scale commutes with the rotation, so only
// dynamic ones take part.

// The block of channels, with one dynamic scale, that holds a part of the lane.
template <class T> DEVICE int block_of(const Job<T>& job, int part) {
  if (T::kScaleBlocks == 1) return 0;
  return (job.channels.first + part * job.channels.gap) / (T::kHeadDim / T::kScaleBlocks);
}

// Returns the function from a head j and a part to the address of their scale.
template <class T> DEVICE auto scale_addresses(const Job<T>& job, const ViewParams& view) {
  const i64 row = job.sample * view.batch + job.token * view.token + job.head * view.head;
  const i64 step = settled(job.tensor.groups * view.head);
  char* first[kParts];
  UNROLL(part, kParts) first[part] = view.data + settled(row + block_of(job, part) * view.channel);
  return [=](int j, int part) { return reinterpret_cast<float*>(first[part] + j * step); };
}

struct Dequantiser {
  float scale[kHeads][kParts];

  DEVICE Values operator()(int j, Values x) const {
    UNROLL(i, kValues) x.at[i] *= scale[j][i / kWidth];
    return x;
  }
};

template <class T> DEVICE Dequantiser find_dequantiser([[maybe_unused]] const SourceRow<T>& row) {
  Dequantiser found;
  UNROLL(i, kHeads * kParts) found.scale[i / kParts][i % kParts] = 1.0F;
  if constexpr (T::kFindsScales) {
    const Job<T>& job = row.source;
    const auto at = scale_addresses(job, shift_params(job.p).scales[place_of(job)]);
    UNROLL(j, kHeads) {
      UNROLL(part, kParts) {
        if (T::kScaleBlocks == 1 && part > 0) {
          found.scale[j][part] = found.scale[j][0];
        } else if (has_head(job, j) && job.channels.has[part]) {
          found.scale[j][part] = *at(j, part);
        }
      }
    }
  }
  return found;
}

// Whether a part of the lane gets new bits: it rotates, or shares a transform or a scale with
// channels that do.
template <class T> DEVICE bool is_changed(const Job<T>& job, [[maybe_unused]] int part) {
  bool changed = T::kHadamardAfter || job.channels.rotary;
  if constexpr (T::kFindsScales) {
    constexpr int kBlock = T::kHeadDim / T::kScaleBlocks;
    const int first = block_of(job, part) * kBlock;
    changed |= first + kBlock > T::kRotaryOffset && first < T::kRotaryOffset + T::kRotaryDim;
  }
  return changed && job.tensor.rotate;
}

// Gives the blocks that are not changed their old scales, in the output's row.
template <class T> DEVICE void copy_scales(Job<T> job, const Dequantiser& old) {
  UNROLL(part, kParts) {
    const int channel = job.channels.first + part * job.channels.gap;
    const bool begins_block = channel % (T::kHeadDim / T::kScaleBlocks) == 0;
    if (is_changed(job, part) || !job.channels.has[part] || !begins_block) continue;
    Job<T> target = job;
    move_to_slot(target);
    const auto at = scale_addresses(target, job.p.found[place_of(job)]);
    UNROLL(j, kHeads) {
      if (has_head(target, j)) *at(j, part) = old.scale[j][part];
    }
  }
}

// Returns the function that rounds the values of head j. What is not changed keeps its bits.
template <class T> DEVICE auto find_requantiser(const SourceRow<T>& row) {
  Job<T> changed = row.job;
  UNROLL(part, kParts) changed.channels.has[part] &= is_changed(row.job, part);
  return [&row, quantise = find_quantiser(changed)](int j, const Values& x) {
    auto slice = quantise(j, x);
    UNROLL(part, kParts) {
      if (!is_changed(row.job, part)) slice.part[part] = row.tile.head[j].part[part];
    }
    return slice;
  };
}
