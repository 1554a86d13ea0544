#include "runtime/tune/tuner.hpp"

#include "base/fail.hpp"
#include "base/log.hpp"
#include "generator/generate.hpp"
#include "generator/name.hpp"
#include "runtime/cuda/kernel_chain.hpp"
#include "runtime/cuda/timer.hpp"
#include "runtime/tune/rehearsal.hpp"
#include "runtime/validate/memory_check.hpp"

namespace ropejit {
namespace {

// With the largest stand-ins, about 10 ms on an H100.
constexpr int kTrialSteps = 6;
constexpr int kTrialReplays = 5;
constexpr int kMostLookahead = 1000;

cache::TuningRecord record_key(const Plan& plan, const Gpu& gpu) {
  return {.operation = name_of(plan.operation),
          .gpu = gpu.name,
          .layout = plan.regime.layout_class(),
          .size_log2 = plan.regime.size_log2};
}

cache::TuningRecord record_of(const Plan& plan, const Gpu& gpu, const Launcher& winner) {
  cache::TuningRecord record = record_key(plan, gpu);
  record.kernel = name_of(winner.kernel->spec);
  record.block_size = winner.block_size;
  record.dependent_launch = winner.dependent_launch;
  record.lookahead = winner.lookahead;
  return record;
}

/// The default comes first. Each differs from it in one setting.
std::vector<Launcher> contenders(const Kernel& kernel, std::int64_t bytes) {
  const Schedule schedule = schedule_of(kernel.spec.operation);
  if (schedule.walks && bytes > kScratchBytes) {
    // A far prefetch can win on the short stand-ins, and cost a long walk a tenth. So its default
    // is half way to the next job, which for a token's team is the short distance.
    const Launcher usual{&kernel}, nearer{.kernel = &kernel, .lookahead = kShortLookahead};
    return schedule.team == Team::token ? std::vector{nearer, usual} : std::vector{usual, nearer};
  }
  std::vector<Launcher> all{{&kernel}};
  const bool any_block_size = schedule.takes_any_block_size();
  for (const int block_size : kBlockSizes) {
    if (any_block_size && block_size != kDefaultBlockSize) all.push_back({&kernel, block_size});
  }
  for (const int lookahead : kLookaheads) {
    // A walk has no block sizes to time, and gains more from the right distance.
    if (any_block_size ? lookahead == kLookaheads.back() : lookahead != kUsualLookahead)
      all.push_back({.kernel = &kernel, .lookahead = lookahead});
  }
  return all;
}

}  // namespace

std::size_t Tuner::KeyHash::operator()(const Key& key) const {
  // The fields that vary most within a process. Equality tells the others apart.
  const auto& [operation, regime] = key.plan;
  const TensorSpec& first = operation.tensors[0];
  const auto mix = [](auto... fields) {
    std::size_t hash = 0;
    ((hash = hash * 131 + static_cast<std::size_t>(fields)), ...);
    return hash;
  };
  return mix(key.gpu, first.channels.head_dim, first.input, first.norm, operation.conjugate,
             operation.positions, operation.table, regime.heads_log2, regime.size_log2);
}

std::optional<Tuner::Known> Tuner::recall(const Key& key) {
  const std::shared_lock lock(known_mutex_);
  const auto found = known_.find(key);
  return found == known_.end() ? std::nullopt : std::optional(found->second);
}

void Tuner::remember(const Key& key, const Known& known) {
  const std::unique_lock lock(known_mutex_);
  Known& place = known_[key];
  if (known.settled || !place.settled) place = known;
}

Launcher Tuner::launcher(const Problem& problem, const Plan& plan, const Gpu& gpu,
                         CUstream stream) {
  const Key key{plan, static_cast<std::int16_t>(gpu.ordinal)};
  std::optional<Known> known = recall(key);
  if (!known) {
    check_memory(driver_, gpu, problem, stream);
    known = first_choice(problem, plan, gpu);
    remember(key, *known);
  }
  if (known->settled || driver_.may_be_capturing(stream)) return known->launcher;

  // Two tunings at once would time each other. Whoever finds one under way uses the default.
  const std::unique_lock lock(tuning_mutex_, std::try_to_lock);
  if (!lock.owns_lock()) return known->launcher;
  if (const auto latest = recall(key); latest && latest->settled) return latest->launcher;
  const Launcher winner = tune(problem, plan, gpu, known->launcher);
  remember(key, {winner, true});
  return winner;
}

void Tuner::adopt(const Plan& plan, const Gpu& gpu, const Launcher& winner) {
  remember({plan, static_cast<std::int16_t>(gpu.ordinal)}, {winner, true});
  cache_.store(record_of(plan, gpu, winner));
}

Tuner::Known Tuner::first_choice(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  if (options_.log) {
    const std::string reason = narrow_reason(problem, plan.operation);
    if (!reason.empty()) log_line("narrow access in {}: {}", name_of(plan.operation), reason);
  }
  if (const std::optional<Launcher> stored = from_record(plan, gpu)) return {*stored, true};
  const Spec spec{plan.operation, default_knobs(plan.operation, plan.regime.load())};
  return {{&kernels_.get(spec, gpu)}, !options_.tune || moved_bytes(problem) == 0};
}

std::optional<Launcher> Tuner::from_record(const Plan& plan, const Gpu& gpu) {
  const std::optional<cache::TuningRecord> record = cache_.find(record_key(plan, gpu));
  if (!record) return std::nullopt;
  const int block_size = record->block_size;
  if (block_size < 32 || block_size > kMaxBlockSize || block_size % 32 != 0) return std::nullopt;
  if (block_size != kDefaultBlockSize && !schedule_of(plan.operation).takes_any_block_size())
    return std::nullopt;
  if (record->lookahead < 0 || record->lookahead > kMostLookahead) return std::nullopt;
  try {
    const Spec spec = parse_spec(record->kernel);
    if (spec.operation != plan.operation || !keeps_bits(spec, plan.regime.load()))
      return std::nullopt;
    return Launcher{&kernels_.get(spec, gpu), block_size, record->dependent_launch,
                    record->lookahead};
  } catch (const Error& error) {
    // Its kernel may be missing where nothing can be compiled, while the default one is there.
    if (options_.log) log_line("tuning record not used: {}", error.what());
    return std::nullopt;
  }
}

Launcher Tuner::tune(const Problem& problem, const Plan& plan, const Gpu& gpu,
                     const Launcher& fallback) {
  const Stopwatch watch;
  const std::vector<Launcher> launchers = contenders(*fallback.kernel, moved_bytes(problem));
  std::vector<Timing> timings;
  try {
    // Freeing plain memory may wait for the whole GPU, which would break another thread's capture.
    if (!gpu.memory_pools) fail(ErrorCode::unsupported, "{} has no memory pools", gpu.name);
    const RelaxedCapture relaxed(driver_);
    const WorkStream stream(driver_);
    const Rehearsal rehearsal(stream, problem, plan.regime.order);
    std::vector<Owned<CUgraph>> candidates;
    candidates.reserve(launchers.size());
    for (const Launcher& candidate : launchers) {
      KernelChain chain(driver_);
      for (int turn = 0; turn < kTrialSteps; ++turn)
        candidate.add_to(chain, driver_, gpu, rehearsal.at(turn), plan);
      candidates.push_back(std::move(chain).finish());
    }
    timings = time_on_gpu(stream, candidates, kTrialSteps, kTrialReplays);
  } catch (const Error& error) {
    if (options_.log) log_line("not tuned: {}: {}", name_of(fallback.kernel->spec), error.what());
    return fallback;
  }

  std::size_t best = 0;
  for (std::size_t i = 1; i < timings.size(); ++i) {
    if (clearly_faster(timings[i], timings[0]) &&
        timings[i].microseconds < timings[best].microseconds)
      best = i;
  }
  const Launcher winner = launchers[best];
  cache_.store_or_warn(record_of(plan, gpu, winner));
  ++counters_.tunings;
  if (options_.log) {
    log_line("tuned: {} for {} at 2^{} bytes: block size {}, lookahead {}%, found in {:.0f} ms",
             name_of(winner.kernel->spec), plan.regime.layout_class(), plan.regime.size_log2,
             winner.block_size, winner.lookahead, watch.milliseconds());
  }
  return winner;
}

}  // namespace ropejit
