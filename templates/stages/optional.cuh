#pragma once

#include "stages/heads.cuh"
#include "stages/norm.cuh"
#include "stages/store.cuh"

// Where a tensor has no norm, these two stand in for its stage.
template <class T> DEVICE auto load_norm_weights([[maybe_unused]] const Job<T>& job) {
  if constexpr (T::kNormalised) {
    return load_weights(job);
  } else {
    return nullptr;
  }
}

template <class T, class Weights, class Team>
DEVICE auto find_normaliser(const Held<T>& held, const Weights& weights, Team& team) {
  if constexpr (T::kNormalised) {
    look_ahead_in_table(held.job, held.rotation);
    return [norm = find_norm(held, weights, team)](int j, const Values& /*x*/) { return norm(j); };
  } else {
    return [](int /*j*/, const Values& x) { return x; };
  }
}

// Threads that shuffle must stay together, so they go on to heads that only some of them have.
template <class T> DEVICE bool is_past_last_head(const Job<T>& job, int j) {
  if constexpr (T::kShufflesResults) {
    return is_beyond_tensor(job, j);
  } else {
    if constexpr (kHeadTeam) {
      return j > 0 && !__any_sync(~0U, has_head(job, j));
    } else {
      return !has_head(job, j);
    }
  }
}

// Whether a warp that could normalise has only heads that it quantises as they are, such as v's.
template <class T> DEVICE bool only_quantises(const Job<T>& job) {
  constexpr bool kTransforms = T::kHadamardBefore || T::kHadamardAfter;
  return T::kNormalised && kHeadTeam && !kTransforms && !__any_sync(~0U, job.tensor.normalise);
}

// The output of a head that is only copied. In the same type it keeps its bits, NaN payloads too.
template <class T, class Words, class Heads, class F>
DEVICE auto keep(const Job<T>& job, const Words& tile, const Heads& heads, int j, F& quantise) {
  if constexpr (kReorders) {
    return quantise(j, reorder(job, heads[j], !kReadsAdjacent));
  } else {
    if constexpr (T::kKeepsType) {
      if (!kSumHeads || job.tensor.fan == 1) return tile.head[j];
    }
    return quantise(j, heads[j]);
  }
}

// The output of head j: its values after `compute`, quantised, or its input where it is only
// copied. A stage that shuffles runs in both cases.
template <class T, class Heads, class Compute, class Quantise>
DEVICE auto quantise_or_keep(const Job<T>& job, const Rotation& rotation,
                             const Tile<typename T::Input>& tile, const Heads& heads, int j,
                             const Compute& compute, const Quantise& quantise) {
  const Values x = heads[j];
  if constexpr (T::kShufflesResults) {
    if (T::kHadamardBefore || T::kHadamardAfter) return quantise(j, compute(x));
    if constexpr (T::kNormalised) {
      const Values computed = compute(x);
      return quantise(j, job.tensor.normalise ? computed : passed_on(job, heads[j]));
    } else {
      return quantise(j, rotation.active && has_head(job, j) ? compute(x) : passed_on(job, x));
    }
  } else {
    if constexpr (kHeadTeam) {
      const auto computed = pinned(quantise(j, compute(x)));
      return pinned(job.tensor.normalise ? computed : keep(job, tile, heads, j, quantise));
    } else {
      return job.tensor.normalise ? quantise(j, compute(x)) : keep(job, tile, heads, j, quantise);
    }
  }
}
