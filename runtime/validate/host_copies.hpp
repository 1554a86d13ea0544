#pragma once

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <vector>

#include "runtime/cuda/resources.hpp"

namespace ropejit {

/// Brings a call's arguments from the current GPU to the host, as they are once the work before the
/// call is done. The stream must not be capturing.
class HostCopies {
 public:
  /// Waits for `stream`.
  HostCopies(const Driver& driver, CUstream stream) : relaxed_(driver), transfers_(driver) {
    driver.check(driver.synchronize(stream), "wait for the stream");
  }

  /// Copies a strided array, and returns where `first` now is. Each of `reaches` is the bytes from
  /// a dimension's first element to its last.
  const char* fetch(const char* first, std::int64_t element_bytes,
                    std::initializer_list<std::int64_t> reaches) {
    std::int64_t lowest = 0;
    std::int64_t highest = element_bytes;
    for (const std::int64_t reach : reaches) (reach < 0 ? lowest : highest) += reach;
    std::vector<char>& copy = copies_.emplace_back(highest - lowest);
    transfers_.copy(copy.data(), first + lowest, copy.size());
    transfers_.wait();
    return copy.data() - lowest;
  }

 private:
  RelaxedCapture relaxed_;
  WorkStream transfers_;
  std::deque<std::vector<char>> copies_;
};

}  // namespace ropejit
