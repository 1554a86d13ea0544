#pragma once

#include <cstdint>
#include <optional>

#include "ropejit/tensor.hpp"

namespace ropejit {

/// Where the rotation of each pair comes from. Make one with the functions below.
///
/// Tables are fp16, bf16, fp32 or fp64, lie on the tensors' device and are read in place. A
/// token's coordinate picks the row. A table's shape is one of
///   [rows, columns]
///   [batch, rows, columns]
///   four dimensions in the order of `Call::layout`, with rows for tokens
/// where batch and heads may be 1.
///
/// `cos_sin` and `angle_table` take one column per pair or one per rotated channel. With
/// `Call::rotary_dim` left at 0, columns count as pairs whenever that many pairs fit in the head,
/// and a table that holds each value twice is then refused.
struct Coefficients {
  enum class Kind : std::uint8_t { cos_sin, complex, packed, angles, matrices, frequencies };

  Kind kind = Kind::cos_sin;
  Tensor first{};
  Tensor second{};
  double scale = 1.0;
  /// Where shapes allow both readings of the columns, whether to refuse values that do not fit
  /// the one taken. By default that is done unless there is a `rotary_dim`. On a GPU the first
  /// calls of a kind wait for the stream to look, unless it is capturing.
  std::optional<bool> check_columns{};
};

/// y0 = x0 cos0 - x1 sin0 and y1 = x1 cos1 + x0 sin1. The two tables share shape and dtype.
inline Coefficients cos_sin(const Tensor& cos, const Tensor& sin) {
  return {Coefficients::Kind::cos_sin, cos, sin};
}

/// One complex64 or complex128 column per pair: cos + i sin.
inline Coefficients complex_table(const Tensor& table) {
  return {Coefficients::Kind::complex, table};
}

/// Each row holds the cosines of all pairs, then their sines.
inline Coefficients packed_table(const Tensor& table) {
  return {Coefficients::Kind::packed, table};
}

/// Angles in radians, up to 2^48 in size; the kernel takes their sine and cosine.
inline Coefficients angle_table(const Tensor& angles) {
  return {Coefficients::Kind::angles, angles};
}

/// A table with two more dimensions, [..., pairs, 2, 2]: (y0, y1) = matrix (x0, x1).
inline Coefficients matrix_table(const Tensor& matrices) {
  return {Coefficients::Kind::matrices, matrices};
}

/// No table: [pairs] radians per position. Coordinates have no upper end and may be negative or
/// fractional. `scale` multiplies cos and sin.
inline Coefficients frequencies(const Tensor& radians_per_position, double scale = 1.0) {
  return {Coefficients::Kind::frequencies, radians_per_position, {}, scale};
}

}  // namespace ropejit
