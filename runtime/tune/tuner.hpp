#pragma once

#include <array>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "runtime/launch/launcher.hpp"

namespace ropejit {

inline constexpr std::array kBlockSizes{kDefaultBlockSize, 64, 256, 512};
inline constexpr std::array kLookaheads{kUsualLookahead, 66, 83, 134, 200};

/// Chooses the launcher for each plan on each GPU: from a tuning record, or else the default.
///
/// An operation's first call on a GPU does all that is slow. It loads or compiles the kernels of
/// every size, and if it is large it also times a few launch settings. Later calls do neither.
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

  Launcher choose(const Problem& problem, const Plan& plan, const Gpu& gpu, CUstream stream);
  bool is_first_call(const Operation& operation, const Gpu& gpu);
  /// Every kernel that the defaults and the tuning records name, for any size of the plan.
  std::vector<Spec> variants_for(const Plan& plan, const Gpu& gpu);
  std::optional<Launcher> from_record(const Plan& plan, const Gpu& gpu);
  Launcher tune(const Problem& problem, const Plan& plan, const Gpu& gpu, const Launcher& standard);

  const Options& options_;
  const Driver& driver_;
  cache::Cache& cache_;
  Kernels& kernels_;
  Counters& counters_;
  std::shared_mutex known_mutex_;
  std::unordered_map<Key, Launcher, KeyHash> known_;
  std::mutex tuning_mutex_;
};

}  // namespace ropejit
