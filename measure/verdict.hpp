#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "measure/sample.hpp"
#include "runtime/host/reference.hpp"

namespace ropejit {

struct Verdict {
  std::int64_t elements = 0;
  std::int64_t wrong = 0;
  double largest_error = 0.0;   ///< Absolute, against fp64.
  double share_of_bound = 0.0;  ///< The largest error as a share of what its element is allowed.
  std::string first_fault;

  [[nodiscard]] bool passed() const { return wrong == 0; }
};

/// By how much an element of this type may miss its exact, saturated value.
double allowed_error(DType dtype, const Exact& exact);

/// The bytes of each written buffer of a sample after a run; empty for the other buffers.
using Results = std::vector<std::vector<char>>;

/// Holds every output element to the fp64 reference and its error bound, and every other byte of
/// the written buffers to what it was.
Verdict judge(const Sample& sample, Results results);

}  // namespace ropejit
