#pragma once

#include <vector>

#include "measure/verdict.hpp"
#include "runtime/cuda/resources.hpp"

namespace ropejit {

/// Copies of a sample on the current GPU. Each set has tensors of its own; tables are shared.
class Staging {
 public:
  Staging(const WorkStream& stream, const Sample& sample, int device, int sets = 1);

  [[nodiscard]] int sets() const { return static_cast<int>(invocations_.size()); }
  [[nodiscard]] const Invocation& invocation(int set = 0) const { return invocations_[set]; }

  /// Where the first set has buffer `index` of the sample; null for one that stays on the host.
  [[nodiscard]] char* address(std::size_t index) const;

  /// Puts the first set's written buffers back as the sample has them.
  void reset() const;
  /// Waits for the stream, and reads the first set's written buffers.
  [[nodiscard]] Results download() const;

 private:
  const WorkStream& stream_;
  const Sample& sample_;
  std::vector<std::vector<DeviceMemory>> memory_;  // By buffer, then by set.
  DeviceMemory workspace_;
  std::vector<Invocation> invocations_;
};

}  // namespace ropejit
