#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "ropejit/call.hpp"

namespace ropejit {

/// The axis whose coordinate `pair` uses, where `split` has the pairs of each of `axes` axes.
template <class Split>
std::size_t axis_of_pair(const Split& split, std::size_t axes, AxisOrder order, std::int64_t pair) {
  if (order == AxisOrder::round_robin) {
    const std::size_t axis = static_cast<std::size_t>(pair) % axes;
    return pair < static_cast<std::int64_t>(axes) * split[axis] ? axis : 0;
  }
  std::size_t axis = 0;
  while (axis + 1 < axes && pair >= split[axis]) pair -= split[axis++];
  return axis;
}

/// `sizes` in pairs, if they count the channels of `rotary_dim`; otherwise as they are.
inline PerAxis in_pairs(PerAxis sizes, std::int64_t rotary_dim) {
  const bool even = std::all_of(sizes.begin(), sizes.end(), [](std::int64_t size) {
    return size >= 0 && size <= kMaxHeadDim && size % 2 == 0;
  });
  if (even && std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}) == rotary_dim) {
    for (std::int64_t& size : sizes) size /= 2;
  }
  return sizes;
}

}  // namespace ropejit
