#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "measure/workload.hpp"
#include "ropejit/shift.hpp"
#include "runtime/problem.hpp"

namespace ropejit {

/// What lies between elements, and in outputs before a run: a NaN in every float type.
inline constexpr char kUnwritten = '\xff';

struct Buffer {
  enum class Use : std::uint8_t {
    data,      ///< Read, and different from one call to the next.
    written,   ///< An output, or a tensor rotated in place.
    table,     ///< Read, and the same for all calls; so are indices and weights.
    host_only  ///< Stays on the host: grid sizes.
  };

  Use use;
  std::vector<char> bytes;

  [[nodiscard]] bool holds(const void* address) const {
    return std::less_equal<const void*>()(bytes.data(), address) &&
           std::less<const void*>()(address, bytes.data() + bytes.size());
  }
};

/// The arguments of `Runtime::apply`, or of `Runtime::backward` where there are gradients, or of a
/// shift that takes one launch.
struct Invocation {
  Call call;
  Gradients gradients;
  Tensor workspace;
  std::optional<Shift> shift;

  [[nodiscard]] Problem problem() const;
  void for_each_tensor(const std::function<void(Tensor&)>& visit);
};

/// A workload's data on the host, the same on every run, and a call over it.
struct Sample {
  /// Throws `Error` for a workload that makes no valid call.
  explicit Sample(const Workload& workload);
  Sample(const Sample&) = delete;
  Sample& operator=(const Sample&) = delete;

  std::deque<Buffer> buffers;
  Invocation invocation;
};

}  // namespace ropejit
