#pragma once

#include "basics.cuh"

// ---- The kernels. With u the gradient of the norm's result, z its input (less the mean, under a
// LayerNorm) and r = 1 / rms(z):
//   dz = r (u w - z r^2 mean(u w z) [- mean(u w)])     dw = sum of u z r     db = sum of u
// The rotation, transposed, lies before that or after it. A Hadamard transform comes first.

// The schedule, at the end, finds each thread's jobs and calls `process`.
template <int kFacts> DEVICE void run(const Params& p, const WalkParams& walk);
DEVICE void check_indices(const Params& p);
DEVICE void prefetch_start(const Params& p);

extern "C" __global__ void __launch_bounds__(kMaxBlockSize, kMinBlocks)
    rope(const __grid_constant__ Params p, const __grid_constant__ WalkParams walk) {
  prefetch_start(p);
  if (kChecksIndices && blockIdx.x + p.check_blocks > gridDim.x - 1) return check_indices(p);
  run<0>(p, walk);
}

#include "stages/hadamard.cuh"
#include "stages/norm.cuh"
#include "stages/rotate.cuh"
#include "stages/store.cuh"

// ---- The gradient of the norm

template <class T> struct Terms {
  Job<T> job;
  Tile<typename T::Input> g;
  Tile<typename T::Output> x;
  Tile<typename T::Weight> w;
  Rotation rotation;

  DEVICE Values u(int j) const {
    const Values given = hadamard_before(job, g[j]);
    return kNormAfter ? given : rotate(job, rotation, j, given);
  }

  DEVICE Values normed(int j) const {
    return kNormAfter ? rotate<true>(job, rotation, j, x[j]) : x[j];
  }
};

template <class T, class Team, class Walker>
DEVICE void backpropagate(const Job<T>& job, Team& team, Walker& walker) {
  const ViewParams& saved = walker.own.saved;
  const auto fetch = [&](const Job<T>& part) {
    return Terms<T>{part, load_tile<typename T::Input>(part, part.tensor.input),
                    load_tile<typename T::Output>(as_written(part), saved), load_weights(part),
                    find_rotation(part)};
  };
  const auto look_ahead_in_both = [&] {
    look_ahead<typename T::Input>(job, job.tensor.input);
    look_ahead<typename T::Output>(job, saved);
  };
  // `fetch` waits for the table. One head alone has too little in flight to fill that time.
  constexpr bool kAsksFirst = kHeadTeam && kHeads == 1;
  if (kAsksFirst) look_ahead_in_both();
  const Terms<T> terms = fetch(job);
  if (!kAsksFirst) look_ahead_in_both();
  const auto centre = find_centre(job, terms, fetch, team);
  const auto sums_of =
      team.template reduce<kSums, 0>(job, terms, fetch, [=](const Terms<T>& part, int j) {
        const Values w = Walker::kParks ? Walker::parked(j) : find_weights(part.job, part.w)(j);
        const Values z = centre(part.job, j, part.normed(j)), u = part.u(j);
        const float all[] = {dot(z, z), dot(multiply(u, z), w), dot(u, w)};
        Sums sums;
        UNROLL(n, kSums) sums.at[n] = all[n];
        return sums;
      });
  const Terms<T> kept{job, terms.g, kept_packed(terms.x), kTokenTeam ? load_weights(job) : terms.w,
                      terms.rotation};
  const auto weight = find_weights(job, kept.w);
  const auto store_head = find_store(job);
  UNROLL(j, kHeads) {
    if (kTokenTeam && !T::kHadamardBefore && !has_head(job, j)) break;
    const Sums sums = sums_of(j);
    // A head that is not there has zeros, which must not become NaN in the totals.
    const float r = has_head(job, j) ? find_factor(job, sums.at[0]) : 0.0F;
    const float share = kL2Norm && sums.at[0] < job.p.epsilon ? 0.0F : -job.tensor.inverse_length;
    const Values z = centre(job, j, kept.normed(j)), u = kept.u(j), ur = multiply(u, r);
    const float along_z = sums.at[1 % kSums] * share * r * r * r;
    const float along_mean = sums.at[kSums - 1] * share * r;
    const Values w = Walker::kParks ? Walker::parked(j) : weight(j);
    Values dz;
    UNROLL(i, kValues) {
      const float away = kLayerNorm ? fmaf(z.at[i], along_z, along_mean) : z.at[i] * along_z;
      dz.at[i] = fmaf(ur.at[i], w.at[i], away);
    }
    store_head(j,
               pinned(find_quantiser(job)(j, kNormAfter ? rotate(job, kept.rotation, j, dz) : dz)));
    walker.totals_of(kWeight, j) = add_products(ur, z, walker.totals_of(kWeight, j));
    if constexpr (T::kHasBias) {
      UNROLL(i, kValues) walker.totals_of(kBias, j).at[i] += u.at[i];
    }
  }
}

template <class T, class Team, class Walker>
DEVICE void process(const Job<T>& job, Team& team, Walker& walker) {
  if constexpr (T::kNormalised) {
    if (job.tensor.normalise) return backpropagate(job, team, walker);
  }
  // Only a tensor whose facts have no norm rotates without one.
  const auto tile = load_input(job);
  const Rotation rotation = T::kNormalised ? Rotation{} : find_rotation(job);
  const auto store_head = find_store(job);
  UNROLL(j, kHeads) {
    if (!T::kHadamardBefore && !has_head(job, j)) break;
    Values x = hadamard_before(job, tile[j]);
    if (rotation.active) x = rotate(job, rotation, j, x);
    if (kReorders && !rotation.active) x = reorder(job, x, !kReadsAdjacent);
    if constexpr (T::kKeepsType) {
      const bool changed = rotation.active || kReorders || T::kHadamardBefore;
      store_head(j, changed ? find_quantiser(job)(j, x) : tile.head[j]);
    } else {
      store_head(j, find_quantiser(job)(j, x));
    }
  }
}

template <class T> DEVICE void prefetch_job(const Job<T>& job, const WalkTensorParams& own) {
  prefetch_heads<typename T::Input>(job, job.tensor.input);
  if (job.tensor.normalise) prefetch_heads<typename T::Output>(job, own.saved);
}

template <class T, class Walker> DEVICE void prepare(const Job<T>& job, Walker& /*walker*/) {
  if constexpr (Walker::kParks) {
    const auto weight = find_weights(job, load_weights(job));
    UNROLL(j, kHeads) Walker::park(j, weight(j));
  }
}

template <class Type> DEVICE void store_total(char* gradient, u32 column, float total) {
  if (gradient) store<Use::other>(gradient + column * Type::kBytes, encode<Type, 1>(&total));
}

// A row of totals has the weight's, and then any bias's.
template <class T>
DEVICE void store_total(T /*facts*/, const WalkTensorParams& own, u32 column, float total) {
  if constexpr (T::kNormalised) {
    if (column < own.length) store_total<typename T::Weight>(own.totals[kWeight], column, total);
  }
  if constexpr (T::kHasBias) {
    column -= own.pitch / 2;
    if (column < own.length) store_total<typename T::Bias>(own.totals[kBias], column, total);
  }
}

#include "checks/indices.cuh"
#include "schedules/walk.cuh"

// Runs after the last launch of `rope`.
extern "C" __global__ void __launch_bounds__(kSummingColumns / 4 * kSummingRows)
    rope_weight_gradient(const __grid_constant__ WalkParams walk) {
  add_up_totals<0>(walk);
}
