#include "measure/search.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "base/dtype.hpp"

namespace ropejit {
namespace {

// Timing cannot be stopped, so it comes in short rounds.
constexpr std::size_t kCandidatesPerRound = 8;
constexpr int kRoundReplays = 7;
constexpr int kFinalReplays = 21;
constexpr std::size_t kFinalists = 4;

SearchSpace filled_in(SearchSpace space, const Operation& operation, const Setting& standard) {
  if (space.heads_per_thread.empty()) space.heads_per_thread = {1, 2, 3, 4, kMaxHeadsPerThread};
  if (space.hints.empty()) {
    space.hints = {CacheHints::none, CacheHints::keep_table, CacheHints::stream_loads,
                   CacheHints::stream_both};
  }
  if (space.block_sizes.empty()) space.block_sizes = {kBlockSizes.begin(), kBlockSizes.end()};
  if (!schedule_of(operation).takes_any_block_size()) space.block_sizes = {standard.block_size};
  // Hints whose effect on the next kernel cannot be measured are left alone.
  if (!has_reader(operation)) space.hints = {standard.knobs.hints};
  return space;
}

class Search {
 public:
  Search(Experiment& experiment, std::function<bool()> first_stop)
      : stop(std::move(first_stop)), experiment_(experiment) {}

  /// False if even the default is wrong. The stored setting runs whatever the budget, or a short
  /// search could replace it by a worse one.
  bool start(const Setting& standard, const Setting& stored) {
    result.candidates.push_back({standard});
    expected_ = experiment_.run(launcher(0));
    const Verdict verdict = experiment_.verify(launcher(0));
    if (!verdict.passed()) {
      result.candidates[0] = {standard, Candidate::Outcome::wrong, verdict.first_fault};
      return false;
    }
    if (stored != standard && admit(stored)) time({1}, kRoundReplays);
    return true;
  }

  /// Tries those that are new.
  void attempt(std::vector<Setting> settings) {
    const Plan& plan = experiment_.plan();
    std::erase_if(settings, [&](const Setting& setting) {
      return !keeps_bits({plan.operation, setting.knobs}, plan.regime.load());
    });
    std::vector<std::size_t> round;
    for (std::size_t i = 0; i < settings.size(); ++i) {
      const Setting& setting = settings[i];
      if (find(setting) != nullptr) continue;
      if (stop()) {
        result.complete = false;
        break;
      }
      if (round.empty()) compile_ahead(std::span(settings).subspan(i));
      if (admit(setting)) round.push_back(result.candidates.size() - 1);
      if (round.size() == kCandidatesPerRound) time(std::exchange(round, {}), kRoundReplays);
    }
    if (!round.empty()) time(round, kRoundReplays);
  }

  /// Tries the fastest setting so far with each of `values`, which `set` puts in.
  template <class Value, class Setter>
  void vary(const std::vector<Value>& values, const Setter& set) {
    const std::vector<std::size_t> ahead = leaders();
    std::vector<Setting> settings(values.size(),
                                  result.candidates[ahead.empty() ? 0 : ahead[0]].setting);
    for (std::size_t i = 0; i < values.size(); ++i) set(settings[i], values[i]);
    attempt(settings);
  }

  /// The best of many noisy times flatters, so the leaders are timed again before one wins.
  void decide() {
    std::vector<std::size_t> finalists;
    for (const std::size_t index : leaders()) {
      if (finalists.size() == kFinalists) break;
      if (slows_reader(index)) {
        result.candidates[index].outcome = Candidate::Outcome::slows_reader;
      } else {
        finalists.push_back(index);
      }
    }
    time(finalists, kFinalReplays);
    for (const std::size_t index : finalists) {
      const Candidate& candidate = result.candidates[index];
      if (clearly_faster(candidate.time, result.candidates[0].time) &&
          candidate.speedup > result.candidates[result.winner].speedup) {
        result.winner = index;
      }
    }
  }

  /// Whether a setting that was tried is wrong, or clearly behind the default.
  [[nodiscard]] bool loses(const Setting& setting) const {
    const Candidate* candidate = find(setting);
    if (candidate->outcome != Candidate::Outcome::timed) return true;
    const Timing standard{candidate->time.microseconds * candidate->speedup,
                          result.candidates[0].time.spread};
    return clearly_faster(standard, candidate->time);
  }

  SearchResult result;
  std::function<bool()> stop;

 private:
  /// The kernels of the next round, side by side.
  void compile_ahead(std::span<const Setting> settings) {
    std::vector<Knobs> variants;
    for (const Setting& setting : settings.first(std::min(settings.size(), kCandidatesPerRound))) {
      if (std::ranges::count(variants, setting.knobs) == 0) variants.push_back(setting.knobs);
    }
    experiment_.prepare(variants);
  }

  [[nodiscard]] const Candidate* find(const Setting& setting) const {
    for (const Candidate& candidate : result.candidates) {
      if (candidate.setting == setting) return &candidate;
    }
    return nullptr;
  }

  Launcher launcher(std::size_t index) {
    return launcher_of(experiment_, result.candidates[index].setting);
  }

  bool admit(const Setting& setting) {
    const bool same = experiment_.run(launcher_of(experiment_, setting)) == expected_;
    result.candidates.push_back(
        same ? Candidate{setting}
             : Candidate{setting, Candidate::Outcome::wrong, "its bits differ from the default's"});
    return same;
  }

  /// The default runs in each round, so that rounds can be compared whatever the clocks do.
  void time(std::vector<std::size_t> round, int replays) {
    round.insert(round.begin(), 0);
    std::vector<Launcher> launchers;
    launchers.reserve(round.size());
    for (const std::size_t index : round) launchers.push_back(launcher(index));
    const Comparison comparison = experiment_.time(launchers, replays);
    for (std::size_t i = 0; i < round.size(); ++i) {
      Candidate& candidate = result.candidates[round[i]];
      candidate.time = comparison.launchers[i];
      candidate.copy = comparison.copy;
      candidate.speedup = comparison.launchers[0].microseconds / candidate.time.microseconds;
    }
  }

  /// Those ahead of the default, the fastest first.
  [[nodiscard]] std::vector<std::size_t> leaders() const {
    const std::vector<Candidate>& all = result.candidates;
    std::vector<std::size_t> ahead;
    for (std::size_t i = 1; i < all.size(); ++i) {
      if (all[i].speedup > 1.0) ahead.push_back(i);
    }
    std::stable_sort(ahead.begin(), ahead.end(),
                     [&](std::size_t a, std::size_t b) { return all[a].speedup > all[b].speedup; });
    return ahead;
  }

  /// Against the default, and against itself without hints.
  bool slows_reader(std::size_t index) {
    if (!has_reader(experiment_.plan().operation)) return false;
    Setting unhinted = result.candidates[index].setting;
    unhinted.knobs.hints = CacheHints::none;
    const std::vector<Timing> timings = experiment_.time_with_reader(
        {launcher(index), launcher(0), launcher_of(experiment_, unhinted)}, kRoundReplays);
    return clearly_faster(timings[1], timings[0]) || clearly_faster(timings[2], timings[0]);
  }

  Experiment& experiment_;
  Results expected_;
};

std::vector<Setting> all_settings(const SearchSpace& space) {
  std::vector<Setting> settings;
  for (const int heads : space.heads_per_thread) {
    for (const CacheHints hints : space.hints) {
      for (const int block_size : space.block_sizes) {
        settings.push_back({{static_cast<std::uint8_t>(heads), hints}, block_size});
      }
    }
  }
  return settings;
}

}  // namespace

bool has_reader(const Operation& operation) {
  return !operation.slots && !operation.write_back && operation.table != TableKind::none &&
         std::all_of(operation.tensors.begin(), operation.tensors.end(),
                     [](const TensorSpec& tensor) { return kInputTypes.has(tensor.output); });
}

Launcher launcher_of(Experiment& experiment, const Setting& setting) {
  return {experiment.launcher(setting.knobs).kernel, setting.block_size, setting.dependent_launch,
          setting.lookahead};
}

SearchResult search(Experiment& experiment, SearchSpace space, const SearchLimits& limits) {
  const Plan& plan = experiment.plan();
  const Setting standard{default_spec(plan).knobs};
  space = filled_in(std::move(space), plan.operation, standard);
  const Launcher usual = experiment.usual_launcher();
  const Setting stored{usual.kernel->spec.knobs, usual.block_size, usual.dependent_launch,
                       usual.lookahead};
  Search search(experiment, limits.must_stop);
  if (!search.start(standard, stored)) return search.result;

  // One knob at a time finds most of the gain early. The whole grid follows if there is time.
  search.vary(space.heads_per_thread, [](Setting& setting, int heads) {
    setting.knobs.heads_per_thread = static_cast<std::uint8_t>(heads);
  });
  search.vary(space.block_sizes, [](Setting& setting, int size) { setting.block_size = size; });
  const auto vary_lookahead = [&] {
    search.vary(std::vector(kLookaheads.begin(), kLookaheads.end()),
                [](Setting& setting, int lookahead) { setting.lookahead = lookahead; });
  };
  // A walk's heads and block size are fixed, so this is its first step.
  if (schedule_of(plan.operation).walks) vary_lookahead();
  search.stop = [&] { return limits.must_stop() || limits.has_had_its_share(); };
  search.vary(space.hints, [](Setting& setting, CacheHints hints) { setting.knobs.hints = hints; });
  vary_lookahead();
  if (usual.kernel->overlap == Overlap::anywhere) {
    search.vary(std::vector{false},
                [](Setting& setting, bool on) { setting.dependent_launch = on; });
  }
  search.attempt(all_settings(space));
  search.decide();

  SearchResult& result = search.result;
  result.decided = result.complete || result.candidates.size() > 1;
  result.changes_record =
      result.decided && (result.winner != 0 || stored == standard || search.loses(stored));
  return result;
}

}  // namespace ropejit
