#pragma once

#include <cstdint>

#include "ropejit/tensor.hpp"

// Single elements of any real or integer dtype in host memory.

namespace ropejit {

double load_real(const char* address, DType dtype);
std::int64_t load_integer(const char* address, DType dtype);

/// Rounds once, to nearest even. e4m3 saturates.
void store_real(char* address, DType dtype, double value);

/// The distance between neighbouring values of `dtype` around `value`.
double unit_in_last_place(DType dtype, double value);

inline constexpr double kLargestE4m3 = 448.0;

}  // namespace ropejit
