#pragma once

#include <random>

#include "measure/sample.hpp"
#include "request/plain.hpp"

namespace ropejit {

/// What the functions that make up a sample share.
class Maker {
 public:
  Maker(const Workload& made, Sample& sample)
      : workload(made), operation(made.operation), sample_(sample), random_(made.scramble) {}

  /// A tensor in a buffer of its own, which ends with its last element. Empty strides are dense.
  Tensor allocate(Buffer::Use use, DType dtype, const Extents& shape, Extents strides = {},
                  std::int64_t shift = 0);

  /// Calls `value` for each element in turn, last dimension fastest.
  static void fill(const Tensor& tensor, const std::function<double(std::int64_t index)>& value);
  /// Normally distributed, and quick for large tensors.
  void fill_random(const Tensor& tensor, double mean = 0.0, double deviation = 1.0);

  /// From 0 to `count` - 1.
  std::int64_t pick(std::int64_t count) { return static_cast<std::int64_t>(random_() % count); }
  double uniform(double low, double high) {
    return low + (high - low) * 0x1p-53 * static_cast<double>(random_() >> 11);
  }
  /// True at random, and only in a scrambled workload.
  bool sometimes(int one_in = 2) { return workload.scramble != 0 && pick(one_in) == 0; }

  void set(Key key, Plain value) { keywords.push_back({key, std::move(value)}); }

  const Workload& workload;
  const Operation& operation;
  /// The request so far.
  std::vector<Tensor> inputs, outputs;
  std::vector<Keyword> keywords;
  /// What only a `Call` can say, and scrambled workloads test: a number beside a tensor.
  std::vector<std::function<void(Call&)>> additions;

 private:
  Sample& sample_;
  std::mt19937_64 random_;
};

/// The tensor that starts `elements` further on.
Tensor advanced(Tensor tensor, std::int64_t elements);

/// Sets the positions, shard and token range. Returns the rows that a table needs.
std::int64_t make_positions(Maker& maker);

void make_coefficients(Maker& maker, std::int64_t rows);

/// Sets the operands, and the gradients for the backward of a norm.
void make_operands(Maker& maker, Gradients& gradients);

/// Sets the keys of a shift, with their slots and scales; and how far they move.
void make_layers(Maker& maker);
void make_distances(Maker& maker);

}  // namespace ropejit
