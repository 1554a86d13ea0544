#pragma once

#include <cstdint>
#include <shared_mutex>
#include <unordered_map>

#include "runtime/cuda/driver.hpp"
#include "runtime/problem.hpp"

// A table with a column per channel holds each value twice, and one with a column per pair does
// not. Where shapes allow both (`Table::check_columns`), values that do not fit the reading are
// refused.

namespace ropejit {

void check_columns_on_host(const Problem& problem);

/// A look at a GPU's table waits for the stream, so only the first calls of each kind take one.
class ColumnCheck {
 public:
  /// Does nothing during a capture.
  void on_gpu(const Driver& driver, const Problem& problem, CUstream stream);

 private:
  std::shared_mutex mutex_;
  std::unordered_map<std::uint64_t, int> calls_;  ///< By kind: those whose table showed nothing.
};

}  // namespace ropejit
