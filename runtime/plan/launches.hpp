#pragma once

#include <cstdint>

#include "runtime/plan/geometry.hpp"

// The second half of planning, also pure: geometry and parameters.

namespace ropejit {

/// The launches that a problem takes: one, unless it has more threads than 31 bits count or more
/// different grids than the parameters hold. Scales over sequences take them for each
/// of three passes.
class Launches {
 public:
  /// A section's thread indices stay below 2^31, with room for the last block and tile.
  static constexpr std::int64_t kMaxThreads = std::int64_t{1} << 30;

  Launches(const Problem& problem, const Plan& plan, Knobs knobs, const Dealing& dealing);

  /// A schedule that walks needs this before `next`: how many blocks fit on the GPU at once.
  void share_out(std::int64_t resident_blocks);

  /// Moves to the first launch, then to each further one. False when there are no more.
  bool next();

  /// After the last launch of a walk: moves to the launch that adds up the blocks' totals, whose
  /// only parameter is `Launch::walk`. False where none is wanted.
  bool next_totals();

  /// Whether another pass, or the totals, are sure to come after the current launch.
  [[nodiscard]] bool is_followed() const;

  [[nodiscard]] Launch& current() { return launch_; }

 private:
  /// Of a sample's tokens, those that this pass visits. To clear its scales it visits one, even
  /// of none.
  [[nodiscard]] std::int64_t visited(std::int64_t tokens) const;
  bool next_in_pass();
  void start_samples();
  /// The first launch that writes some samples also checks the indices of all their tokens.
  void deal_checks();
  /// Gives each section its tokens of `samples` samples, from `first` on.
  void deal_tokens(std::int64_t samples, std::int64_t first);

  const Problem& problem_;
  Schedule schedule_;
  int lookahead_;
  std::int64_t most_walking_blocks_ = 0;
  Launch launch_;
  std::int64_t samples_per_launch_, tokens_per_launch_ = 0;
  std::int64_t next_sample_ = 0, samples_ = 0, next_token_ = 0;
  bool started_ = false;
};

}  // namespace ropejit
