#pragma once

#include "stages/gather.cuh"
#include "stages/store.cuh"

// ---- The scales of keys that are shifted. A given scale commutes with the rotation, so only
// dynamic ones take part.

// The block of channels, with one dynamic scale, that holds a part of the lane.
template <class T> DEVICE int block_of(const Job<T>& job, int part) {
  return (job.channels.first + part * job.channels.gap) / (T::kHeadDim / T::kScaleBlocks);
}

template <class T>
DEVICE float& scale_in(const ViewParams& view, const Job<T>& job, int j, int part) {
  const i64 row = job.sample * view.batch + job.token * view.token + job.head * view.head;
  const i64 block = T::kScaleBlocks == 1 ? 0 : block_of(job, part) * view.channel;
  const i64 step = settled(job.tensor.groups * view.head);
  return *reinterpret_cast<float*>(view.data + settled(row + block) + j * step);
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
  UNROLL(i, kHeads * kParts) {
    const int j = i / kParts, part = i % kParts;
    found.scale[j][part] = 1.0F;
    if constexpr (T::kFindsScales) {
      const Job<T>& job = row.source;
      if (!has_head(job, j) || !job.channels.has[part]) continue;
      found.scale[j][part] = scale_in(shift_params(job.p).scales[place_of(row.job)], job, j, part);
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

// Returns the function that rounds the values of head j. What is not changed keeps its bits and
// its scale.
template <class T>
DEVICE auto find_requantiser(const SourceRow<T>& row, [[maybe_unused]] const Dequantiser& old) {
  Job<T> changed = row.job, target = row.job;
  UNROLL(part, kParts) changed.channels.has[part] &= is_changed(row.job, part);
  if constexpr (T::kFindsScales) {
    move_to_slot(target);
  }
  return [&, target, quantise = find_quantiser(changed)](int j, const Values& x) {
    auto slice = quantise(j, x);
    UNROLL(part, kParts) {
      if (is_changed(target, part)) continue;
      slice.part[part] = row.tile.head[j].part[part];
      if constexpr (T::kFindsScales) {
        const int channel = target.channels.first + part * target.channels.gap;
        const bool begins_block = channel % (T::kHeadDim / T::kScaleBlocks) == 0;
        if (begins_block && target.channels.has[part] && has_head(target, j))
          scale_in(target.p.found[place_of(target)], target, j, part) = old.scale[j][part];
      }
    }
    return slice;
  };
}
