#pragma once

#include <cstdint>

#include "runtime/plan/plan.hpp"

// Deals a problem's tokens, heads and lanes to threads, as its schedule asks.

namespace ropejit {

struct Launch {
  kernel::ShiftParams params;  ///< Any kernel but a shift takes only the `Params` of it.
  kernel::WalkParams walk;     ///< Set only where the schedule walks.
  std::uint32_t blocks;        ///< Without `Params::check_blocks`.
  std::uint32_t block_size, shared_bytes;
  /// By section: the tokens of a sample, or 0 where it has nothing to do.
  SmallList<std::int64_t, kMaxTensors> lengths;
};

/// What a launch may choose without changing a bit, where the schedule allows.
struct Dealing {
  int block_size;
  int lookahead;  ///< How far threads prefetch, in percent of the usual distance.
  int multiprocessors;
  std::int64_t max_threads;
  bool clears = false;  ///< Also sets the parameters that no thread reads, to 0.
};

/// Sets all that the launches of a problem share. Returns the most tokens that a section may take
/// in one launch.
std::int64_t deal_threads(const Problem& problem, const Plan& plan, Knobs knobs,
                          const Dealing& dealing, Launch& launch);

/// Makes a section's threads prefetch `tokens` further on in the order of memory; with 0, not at
/// all.
void look_ahead(const Task& leader, std::int64_t tokens, kernel::Section& section);

/// The blocks that a section needs for `tokens` tokens.
std::uint32_t blocks_for(const Launch& launch, const kernel::Section& section, std::int64_t tokens);

}  // namespace ropejit
