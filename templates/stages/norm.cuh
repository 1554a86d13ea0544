#pragma once

#include "schedules/teamwork.cuh"
#include "stages/rotate.cuh"
#include "stages/vectors.cuh"

// ---- The norm

// From the sum of squares to what the values are multiplied by. An L2 norm has its epsilon squared.
template <class T> DEVICE float find_factor(const Job<T>& job, float squares) {
  if constexpr (kL2Norm) {
    return rsqrtf(squares < job.p.epsilon ? job.p.epsilon : squares);
  } else {
    return rsqrtf(fmaf(squares, job.tensor.inverse_length, job.p.epsilon));
  }
}

// A team that holds whole heads in its registers can finish one before it begins the next, and so
// needs fewer registers.
template <class T> inline constexpr bool kHeadByHead = kHeadTeam&& kLaneSteps<T> == 1 && !kBackward;

// Returns the function that takes a LayerNorm's mean from the values of a part's head j. A pass of
// its own keeps the variance exact, however large the mean. `data.normed(j)` gives the values.
template <class T, class Data, class Fetch, class Team>
DEVICE auto find_centre(const Job<T>& job, const Data& held, const Fetch& fetch, Team& team) {
  if constexpr (kLayerNorm) {
    const auto total_of = team.template reduce<1, 1>(job, held, fetch, [](const Data& data, int j) {
      Sums sums{};
      for (const float value : data.normed(j).at) sums.at[0] += value;
      return sums;
    });
    float totals[kHeads] = {};
    UNROLL(j, (kHeadByHead<T> ? 0 : kHeads)) totals[j] = total_of(j).at[0];
    return [=](const Job<T>& part, int j, Values x) {
      const float mean =
          (kHeadByHead<T> ? total_of(j).at[0] : totals[j]) * part.tensor.inverse_length;
      UNROLL(i, kValues)
        x.at[i] -= has_head(part, j) && part.channels.has[i / kWidth] ? mean : 0.0F;
      return x;
    };
  } else {
    return [](const Job<T>& /*part*/, int /*j*/, const Values& x) { return x; };
  }
}

// What a part of a job holds while its team sums.
template <class T> struct Held {
  Job<T> job;
  Tile<typename T::Input> tile;
  Rotation rotation;

  DEVICE Values normed(int j) const {
    return kNormAfter ? rotate(job, rotation, j, tile[j]) : tile[j];
  }
};

// With over 256 channels in a head, too few tokens are in flight to hide the wait for their rows.
// Tokens that follow each other mostly have rows that do.
template <class T> DEVICE void look_ahead_in_table(const Job<T>& job, const Rotation& rotation) {
  if constexpr (kHeadTeam && T::kHeadDim > 256 && kOneAxis && !kTablePerHead) {
    if (!rotation.active || job.head > 0) return;
    prefetch_row(job.p.table, job.sample, *rotation.row, job.section.tokens_ahead, job.lane);
  }
}

// Returns the function that normalises head j, and first rotates it if the norm comes after. With
// teams of one head, all their threads call it.
template <class T, class Team>
DEVICE auto find_norm(const Held<T>& held, const Tile<typename T::Weight>& weights, Team& team) {
  const auto fetch = [](const Job<T>& part) {
    return Held<T>{part, load_tile<typename T::Input>(part, part.tensor.input),
                   kNormAfter ? find_rotation(part) : Rotation{}};
  };
  const auto centre = find_centre(held.job, held, fetch, team);
  const auto squares =
      team.template reduce<1, 0>(held.job, held, fetch, [=](const Held<T>& data, int j) {
        const Values x = centre(data.job, j, data.normed(j));
        return Sums{{dot(x, x)}};
      });
  const Held<T> kept{held.job, kept_packed(held.tile), held.rotation};
  return [=, affine = find_affine(held.job, weights)](int j) {
    const Values x = centre(kept.job, j, kept.normed(j));
    const Sums sums =
        kHeadByHead<T> ? share<1, T::kLaneThreads>({{dot(x, x)}}, kept.job.lane) : squares(j);
    Values y = affine(j, multiply(x, find_factor(kept.job, sums.at[0])));
    if constexpr (kNormAfter) {
      return y;
    } else {
      if constexpr (kStepwise && T::Input::kBytes < 4) {
        const auto rounded = encode<typename T::Input, kValues>(y.at);
        UNROLL(i, kValues) y.at[i] = T::Input::get(rounded.word, i);
      }
      return y;
    }
  };
}
