#pragma once

#include <cstdint>
#include <string>

#include "generator/variants.hpp"
#include "runtime/problem.hpp"

// The first half of planning, pure and cheap: which kernel a problem needs.

namespace ropejit {

/// The order of the first tensor's dimensions in memory, whatever order its shape has.
enum class MemoryOrder : std::uint8_t { bshd, sbhd, bhsd };

/// The class of calls that share one tuning.
struct Regime {
  MemoryOrder order = MemoryOrder::bshd;
  bool in_place = false;
  /// Of the most heads that a tensor has: rounded down and at most 3, but for blocks of whole
  /// tokens, where it limits the kernels that can serve, rounded up.
  std::uint8_t heads_log2 = 0;
  std::uint8_t size_log2 = 0;  ///< Of the bytes read plus written.
  bool plain = false;          ///< As `Load` has it. Tuning records do not tell this apart.

  [[nodiscard]] Load load() const { return {std::int64_t{1} << size_log2, 1 << heads_log2, plain}; }
  /// All but the size, such as "bshd-in_place-8_heads".
  [[nodiscard]] std::string layout_class() const;

  bool operator==(const Regime&) const = default;
};

struct Plan {
  Operation operation;
  Regime regime;

  bool operator==(const Plan&) const = default;
};

Plan make_plan(const Problem& problem);

/// The kernel that a plan runs unless a tuning record names another.
inline Spec default_spec(const Plan& plan) {
  return {plan.operation, default_knobs(plan.operation, plan.regime.load())};
}

/// The heads that threads work on: of input and output the fewer, and none for a copy in place.
inline std::int64_t working_heads(const Task& task) {
  return task.in_place && task.only_copies() ? 0 : std::min(task.input.heads, task.output.heads);
}

/// Bytes of the tensors that are read plus written. Tables are not counted.
std::int64_t moved_bytes(const Problem& problem);

/// False where no kernel needs to run.
bool has_work(const Problem& problem);

/// Why `operation` makes accesses of less than 16 bytes; empty if it does not.
std::string narrow_reason(const Problem& problem, const Operation& operation);

}  // namespace ropejit
