#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/problem.hpp"

// RoPE in fp64 on host memory: what kernels are checked against, and what rare CPU calls run on.
// It shares no arithmetic with the templates.

namespace ropejit {

/// A value before rounding, and by how much a kernel may miss it besides half a unit in the last
/// place of the output's type.
struct Exact {
  double value = 0.0;
  double slack = 0.0;
};

using Matrix = std::array<double, 4>;  ///< By rows.

/// What a pair is multiplied with at this coordinate, which the table must cover.
Matrix pair_matrix(const Table& table, const Channels& channels, std::int64_t sample,
                   std::int64_t head, int pair, double coordinate);

/// Computes one task, a token at a time.
class Reference {
 public:
  Reference(const Problem& problem, const Task& task);

  /// Reads all that the token needs; `result` may then be written over the input.
  void compute(std::int64_t sample, std::int64_t token);

  [[nodiscard]] const Exact& result(std::int64_t head, std::int64_t channel) const {
    return row_[head / repeats_ * head_dim_ + channel];
  }

  /// The same before its scale, which is what is written back.
  [[nodiscard]] const Exact& unscaled(std::int64_t head, std::int64_t channel) const {
    return unscaled_[head * head_dim_ + channel];
  }

  /// The dynamic scale of a block of channels.
  [[nodiscard]] const Exact& scale(std::int64_t head, int block) const {
    return scales_[head * task_.spec.scale_blocks + block];
  }

  /// Where that scale is stored. Null for a skipped token, and for a scale that several tokens or
  /// heads share, except at the first of them.
  [[nodiscard]] char* scale_destination(std::int64_t head, int block) const;

  /// The input element whose bits an output element must keep, or null.
  [[nodiscard]] const char* kept(std::int64_t head, std::int64_t channel) const;

  /// Where the token's output goes; null for a slot that writes nothing.
  [[nodiscard]] char* destination(std::int64_t head) const;

  /// In the backward of a norm: each vector's gradient, summed over all tokens so far.
  using Gradients = std::array<std::vector<Exact>, kernel::kVectors>;
  [[nodiscard]] const Gradients& gradients() const { return gradients_; }

 private:
  /// All but the scale.
  void transform(std::int64_t sample, std::int64_t token);
  /// Raises `largest`, by head and block, to the magnitudes in the row.
  void measure(std::vector<Exact>& largest) const;
  /// Sets the scales of the sample's whole sequence.
  void measure_sequence(std::int64_t sample);
  void set_scales(const std::vector<Exact>& largest);
  void divide_by_scales();
  [[nodiscard]] char* row_in(const View& view, std::int64_t head) const;
  /// Where the token's head lies in the input, or in its scales.
  [[nodiscard]] const char* source_in(const View& view, std::int64_t head) const;
  void find_rows();
  /// Whether a shift gives a channel new bits, and a new scale.
  [[nodiscard]] bool is_shifted(std::int64_t channel) const;
  [[nodiscard]] double input_scale(std::int64_t head, std::int64_t channel) const;
  void load();
  /// Applies the norm without its vectors, and keeps what it multiplied each group by.
  void standardise(std::vector<Exact>& values);
  /// Nothing where the task has no such vector.
  [[nodiscard]] std::optional<double> element_of(kernel::Vector vector, std::size_t index) const;
  [[nodiscard]] double weight(std::size_t element) const;
  void normalise();
  void find_matrices();
  /// With `back`, by the transposed matrices from the output's channels to the input's.
  void rotate(std::vector<Exact>& values, bool back) const;
  void apply_hadamard();
  void backpropagate_norm();

  const Problem& problem_;
  const Task& task_;
  std::int64_t head_dim_, heads_, repeats_, summed_;
  std::size_t norm_length_, vector_length_;  ///< 0 without a norm.
  std::int64_t sample_ = 0, token_ = 0;
  std::int64_t source_ = 0, slot_ = 0;  ///< Rows of the caches; negative for a skipped token.
  bool rotated_ = false;
  std::vector<Exact> row_, saved_;  // While computing, `slack` is a magnitude.
  std::vector<Exact> unscaled_, scales_;
  std::int64_t measured_ = -1;  ///< The sample whose sequence `scales_` are of.
  Gradients gradients_;
  std::vector<double> factors_;
  std::vector<bool> clamped_;     ///< By group: an L2 norm divided by its epsilon.
  std::vector<Matrix> matrices_;  ///< By head, where the table has heads, and pair.
};

/// Computes a problem whose memory is all on the host.
void run_on_host(const Problem& problem);

/// The dynamic scales of sequences that have no tokens.
void store_least_scales(const Problem& problem, const Task& task);

}  // namespace ropejit
