#pragma once

#include <array>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "runtime/launch/launcher.hpp"

namespace ropejit {

inline constexpr std::array kBlockSizes{kDefaultBlockSize, 64, 256, 512};
inline constexpr int kShortLookahead = 66;
inline constexpr std::array kLookaheads{kUsualLookahead, kShortLookahead, 134, 200};

/// Knows the best launcher for each plan on each GPU: from memory, else from a tuning record, else
/// by timing block sizes and lookaheads once.
class Tuner {
 public:
  Tuner(const Options& options, const Driver& driver, cache::Cache& cache, Kernels& kernels,
        Counters& counters)
      : options_(options), driver_(driver), cache_(cache), kernels_(kernels), counters_(counters) {}

  /// `gpu` must be current. After the first call for a plan this is one lookup.
  Launcher launcher(const Problem& problem, const Plan& plan, const Gpu& gpu, CUstream stream);

  /// Makes `winner` the launcher from now on, here and in later processes. Throws `Error` where
  /// the record cannot be stored.
  void adopt(const Plan& plan, const Gpu& gpu, const Launcher& winner);

 private:
  struct Key {
    Plan plan;
    std::int16_t gpu;

    bool operator==(const Key&) const = default;
  };
  struct KeyHash {
    std::size_t operator()(const Key& key) const;
  };
  struct Known {
    Launcher launcher;
    bool settled = false;  ///< False for a default that is still to be tuned.
  };

  Known first_choice(const Problem& problem, const Plan& plan, const Gpu& gpu);
  std::optional<Launcher> from_record(const Plan& plan, const Gpu& gpu);
  Launcher tune(const Problem& problem, const Plan& plan, const Gpu& gpu, const Launcher& fallback);
  std::optional<Known> recall(const Key& key);
  void remember(const Key& key, const Known& known);

  const Options& options_;
  const Driver& driver_;
  cache::Cache& cache_;
  Kernels& kernels_;
  Counters& counters_;
  std::shared_mutex known_mutex_;
  std::unordered_map<Key, Known, KeyHash> known_;
  std::mutex tuning_mutex_;
};

}  // namespace ropejit
