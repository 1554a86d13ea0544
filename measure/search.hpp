#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "measure/experiment.hpp"

namespace ropejit {

/// Everything that tuning may change.
struct Setting {
  Knobs knobs{};
  int block_size = kDefaultBlockSize;
  bool dependent_launch = true;
  int lookahead = kUsualLookahead;

  bool operator==(const Setting&) const = default;
};

/// The values to try, besides the default's. An empty list stands for all the usual ones.
struct SearchSpace {
  std::vector<int> heads_per_thread{};
  std::vector<CacheHints> hints{};
  std::vector<int> block_sizes{};
};

struct Candidate {
  enum class Outcome : std::uint8_t {
    timed,
    wrong,        ///< Its output was not right, so it was not timed.
    slows_reader  ///< It was ahead alone, and behind with a kernel that reads its output.
  };

  Setting setting;
  Outcome outcome = Outcome::timed;
  std::string fault{};
  Timing time{};
  Timing copy{};         ///< Timed in turns with it.
  double speedup = 0.0;  ///< Over the default, timed in turns with it.
};

struct SearchResult {
  std::vector<Candidate> candidates;  ///< The default comes first.
  std::size_t winner = 0;             ///< The default, unless another is clearly faster.
  bool complete = true;               ///< False where it was stopped.
  /// False where it was stopped before it timed anything beside the default, so that nothing won.
  bool decided = true;
  /// The winner is to be stored. An earlier winner stays unless it is now clearly the slower one.
  bool changes_record = false;
};

/// Each is asked before the next candidate is tried.
struct SearchLimits {
  std::function<bool()> must_stop;
  /// Ends a search only after its first steps, which find most of the gain.
  std::function<bool()> has_had_its_share;
};

/// Whether `Experiment::time_with_reader` can read this operation's outputs.
bool has_reader(const Operation& operation);

/// Checks and times settings, the most promising first, within the limits. The default is held
/// against fp64, and all others against its bits. Nothing is stored.
SearchResult search(Experiment& experiment, SearchSpace space, const SearchLimits& limits);

Launcher launcher_of(Experiment& experiment, const Setting& setting);

}  // namespace ropejit
