#pragma once

#include "tiles.cuh"
#include ROPE_POSITIONS
#include ROPE_AXES
#include ROPE_COEFFICIENTS

struct Rotation {  // Of one lane of one token.
  bool active;
  Row row[kAxes];
  Matrix matrix[kPairs];
};

template <class T> DEVICE void fill_matrices(const Job<T>& job, u32 head, Rotation& rotation) {
  UNROLL(run, kPairs / kRun) {
    int pair = job.channels.pair + run * kRun;
    if constexpr (kFolded) {
      // A lane has interleaved pairs from both halves of the window, so that a head fits a warp.
      if (run * kRun >= kPairs / 2) pair += T::kRotaryDim / 4 - kPairs / 2;
    }
    if constexpr (kOneAxis) {
      find_matrices(job.p.table, job.sample, head, *rotation.row, pair,
                    rotation.matrix + run * kRun);
    } else {
      find_matrices(job.p.table, job.sample, head, on_axis_of(pair, rotation.row), pair,
                    rotation.matrix + run * kRun);
    }
  }
}

template <class T> DEVICE Rotation find_rotation(Job<T> job) {
  Rotation rotation{};
  if (kRotates && job.tensor.rotate && job.channels.rotary && has_head(job, 0)) {
    job.token += job.tensor.token_offset;
    const Position at = locate(job.p, job);
    rotation.active = at.valid && has_rows(job.p.table, at);
    UNROLL(a, kAxes) rotation.row[a] = row_of(job.p.positions.indices, at.axis[a]);
  }
  [[maybe_unused]] u32 active = rotation.active;
  if constexpr (!T::kOnlyRotates) {
    asm("" : "+r"(active));  // Or the compiler would write the identity once for each way past.
  }
  UNROLL(i, kPairs) rotation.matrix[i] = {1.0F, 0.0F, 0.0F, 1.0F};
  if constexpr (!kTablePerHead) {
    if (active) fill_matrices(job, 0, rotation);
  }
  return rotation;
}

// Moves a lane's pairs from adjacent places to half-split ones, or with `joins` the other way.
template <class T> DEVICE Values reorder(const Job<T>& job, const Values& x, bool joins) {
  Values y;
  UNROLL(i, kValues) {
    const int split = i / 2 + i % 2 * kPairs;
    y.at[joins ? i : split] = x.at[joins ? split : i];
  }
  return job.channels.rotary && job.tensor.rotate ? y : x;
}

// Rounds two values to a type, unless they have it.
template <class Type> DEVICE void round_both(Coefficient& first, Coefficient& second) {
  if constexpr (Type::kBytes < 4) {
    const float both[] = {static_cast<float>(first), static_cast<float>(second)};
    const auto rounded = encode<Type, 2>(both);
    first = Type::get(rounded.word, 0);
    second = Type::get(rounded.word, 1);
  }
}

template <class Step> DEVICE void turn_stepwise(const Matrix& m, float& x0, float& x1) {
  Coefficient y0 = m.a * x0, y1 = m.d * x1, from_x1 = m.b * x1, from_x0 = m.c * x0;
  round_both<Step>(y0, y1);
  round_both<Step>(from_x1, from_x0);
  y0 += from_x1;
  y1 += from_x0;
  round_both<Step>(y0, y1);
  x0 = static_cast<float>(y0);
  x1 = static_cast<float>(y1);
}

// The fmaf is spelled out, and contraction is off, so that no knob changes a bit. An inactive
// rotation is the identity, which would still spread an infinity to its partner.
template <bool kBack = false, class T>
DEVICE Values rotate(const Job<T>& job, Rotation rotation, int j, Values x) {
  if constexpr (kTablePerHead) {
    if (rotation.active) fill_matrices(job, has_head(job, j) ? head_of(job, j) : 0, rotation);
  }
  if constexpr (kReorders) {
    if (kReadsAdjacent != kBack) x = reorder(job, x, false);
  }
  UNROLL(i, kRotates ? kPairs : 0) {
    Matrix m = rotation.matrix[i];
    if (kPureRotation) m = {m.a, -m.c, m.c, m.a};
    if (kConjugate != kBack) m = {m.a, m.c, m.b, m.d};
    float &x0 = x.at[i * kPairStep], &x1 = x.at[i * kPairStep + kPartnerGap];
    if constexpr (kStepwise) {
      if (!(T::kNormalised || T::kHadamardBefore || T::kHadamardAfter) || rotation.active)
        turn_stepwise<typename T::Step>(m, x0, x1);
    } else {
      const float y0 = fmaf(m.a, x0, m.b * x1);
      x1 = fmaf(m.d, x1, m.c * x0);
      x0 = y0;
    }
  }
  if constexpr (kReorders) {
    if (kReadsAdjacent == kBack) x = reorder(job, x, true);
  }
  return x;
}

// Values that do not rotate, in the order of the output's channels.
template <class T> DEVICE Values passed_on(const Job<T>& job, const Values& x) {
  return kReorders ? reorder(job, x, !kReadsAdjacent) : x;
}
