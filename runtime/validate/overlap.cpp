#include "runtime/validate/overlap.hpp"

#include <cstdlib>

namespace ropejit {
namespace {

/// The length of the window, from the array's lowest byte, that holds all its bytes modulo
/// `period`.
std::int64_t folded_length(const Array& array, std::int64_t period) {
  std::int64_t length = size_of(array.dtype);
  for (int d = 0; d < array.rank; ++d) {
    const std::int64_t stride = std::abs(array.stride[d]);
    if (stride != period)
      length += (stride < period ? stride : stride % period) * (array.size[d] - 1);
  }
  return length;
}

/// Slices of one buffer, such as q and k of a fused QKV, repeat with one of their strides and
/// keep to different windows of that period. `distance` runs from a's lowest byte to b's.
bool apart_in_some_period(const Array& a, const Array& b, std::int64_t distance) {
  for (int d = 0; d < a.rank; ++d) {
    const std::int64_t period = std::abs(a.stride[d]);
    if (period == 0) continue;
    std::int64_t start = distance % period;
    if (start < 0) start += period;
    if (folded_length(a, period) <= start && start + folded_length(b, period) <= period) {
      return true;
    }
  }
  return false;
}

}  // namespace

bool may_overlap_itself(const Array& array) {
  // Each dimension must step over all that the dimensions with smaller strides reach.
  for (int d = 0; d < array.rank; ++d) {
    if (array.size[d] == 1) continue;
    const std::int64_t stride = std::abs(array.stride[d]);
    std::int64_t reach = size_of(array.dtype);
    for (int inner = 0; inner < array.rank; ++inner) {
      const std::int64_t inner_stride = std::abs(array.stride[inner]);
      if (inner != d && inner_stride <= stride) reach += inner_stride * (array.size[inner] - 1);
    }
    if (stride < reach) return true;
  }
  return false;
}

bool interleaved_apart(const Array& a, const Array& b) {
  const auto distance = static_cast<std::int64_t>(b.begin - a.begin);
  return apart_in_some_period(a, b, distance) || apart_in_some_period(b, a, -distance);
}

}  // namespace ropejit
