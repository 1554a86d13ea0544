#include "runtime/tune/tuner.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "generator/name.hpp"
#include "runtime/cuda/kernel_chain.hpp"
#include "runtime/cuda/timer.hpp"
#include "runtime/tune/rehearsal.hpp"
#include "runtime/validate/memory_check.hpp"

namespace ropejit {
namespace {

// With the largest stand-ins, about 10 ms on an H100.
constexpr int kTrialSteps = 4;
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

/// The kernel that a record names, if the record is one that `plan` can follow with the same bits.
std::optional<Spec> spec_of(const cache::TuningRecord& record, const Plan& plan) {
  const int block_size = record.block_size;
  if (block_size < kWarpSize || block_size > kMaxBlockSize || block_size % kWarpSize != 0)
    return std::nullopt;
  if (block_size != kDefaultBlockSize && !schedule_of(plan.operation).takes_any_block_size())
    return std::nullopt;
  if (record.lookahead < 0 || record.lookahead > kMostLookahead) return std::nullopt;
  try {
    const Spec spec = parse_spec(record.kernel);
    if (spec.operation == plan.operation && keeps_bits(spec, plan.regime.load())) return spec;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// A small call is mostly latency, which no launch setting changes. And trials mislead unless they
/// resemble the call: they scatter no rows as a shift does, and a walk's must have its full length.
bool can_gain(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const std::int64_t bytes = moved_bytes(problem);
  if (bytes <= gpu.l2_bytes / 4 || plan.operation.shift) return false;
  return !schedule_of(plan.operation).walks || bytes <= kWholeTrialBytes;
}

/// The default comes first. Each of the others differs from it in one setting.
std::vector<Launcher> contenders(const Launcher& standard) {
  std::vector<Launcher> all{standard};
  const bool any_block_size = schedule_of(standard.kernel->spec.operation).takes_any_block_size();
  for (const int block_size : kBlockSizes) {
    if (any_block_size && block_size != standard.block_size)
      all.emplace_back(standard).block_size = block_size;
  }
  for (const int lookahead : kLookaheads) {
    // A walk has no block sizes to time, and gains more from the right distance.
    if (lookahead != standard.lookahead && (lookahead == kLookaheads.back()) == any_block_size)
      all.emplace_back(standard).lookahead = lookahead;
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

Launcher Tuner::launcher(const Problem& problem, const Plan& plan, const Gpu& gpu,
                         CUstream stream) {
  const Key key{plan, static_cast<std::int16_t>(gpu.ordinal)};
  {
    const std::shared_lock lock(known_mutex_);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
  }
  const Launcher chosen = choose(problem, plan, gpu, stream);
  const std::unique_lock lock(known_mutex_);
  return known_.emplace(key, chosen).first->second;
}

void Tuner::adopt(const Plan& plan, const Gpu& gpu, const Launcher& winner) {
  cache_.store(record_of(plan, gpu, winner));
  const std::unique_lock lock(known_mutex_);
  known_[{plan, static_cast<std::int16_t>(gpu.ordinal)}] = winner;
}

Launcher Tuner::choose(const Problem& problem, const Plan& plan, const Gpu& gpu, CUstream stream) {
  check_memory(driver_, gpu, problem, stream);
  if (options_.log) {
    const std::string reason = narrow_reason(problem, plan.operation);
    if (!reason.empty()) log_line("narrow access in {}: {}", name_of(plan.operation), reason);
  }
  const bool first = is_first_call(plan.operation, gpu);
  if (first) kernels_.load_all(variants_for(plan, gpu), gpu);
  if (const std::optional<Launcher> stored = from_record(plan, gpu)) return *stored;
  const Launcher standard{&kernels_.get(default_spec(plan), gpu)};
  if (!first || !options_.tune || !can_gain(problem, plan, gpu) || driver_.may_be_capturing(stream))
    return standard;
  // Two tunings at once would time each other. Whoever finds one under way keeps the default.
  const std::unique_lock lock(tuning_mutex_, std::try_to_lock);
  return lock.owns_lock() ? tune(problem, plan, gpu, standard) : standard;
}

bool Tuner::is_first_call(const Operation& operation, const Gpu& gpu) {
  const std::shared_lock lock(known_mutex_);
  return std::ranges::none_of(known_, [&](const auto& known) {
    return known.first.gpu == gpu.ordinal && known.first.plan.operation == operation;
  });
}

std::vector<Spec> Tuner::variants_for(const Plan& plan, const Gpu& gpu) {
  std::vector<Spec> specs = default_variants(plan.operation);
  cache::TuningRecord key = record_key(plan, gpu);
  for (key.size_log2 = 0; key.size_log2 <= kLargestSizeLog2; ++key.size_log2) {
    const std::optional<cache::TuningRecord> record = cache_.find(key);
    const std::optional<Spec> spec = record ? spec_of(*record, plan) : std::nullopt;
    if (spec && std::ranges::count(specs, *spec) == 0) specs.push_back(*spec);
  }
  return specs;
}

std::optional<Launcher> Tuner::from_record(const Plan& plan, const Gpu& gpu) {
  const std::optional<cache::TuningRecord> record = cache_.find(record_key(plan, gpu));
  const std::optional<Spec> spec = record ? spec_of(*record, plan) : std::nullopt;
  if (!record || !spec) return std::nullopt;
  try {
    return Launcher{&kernels_.get(*spec, gpu), record->block_size, record->dependent_launch,
                    record->lookahead};
  } catch (const Error& error) {
    // With compiling off, a cache may lack the record's kernel and still have the default one.
    if (options_.log) log_line("tuning record not used: {}", error.what());
    return std::nullopt;
  }
}

Launcher Tuner::tune(const Problem& problem, const Plan& plan, const Gpu& gpu,
                     const Launcher& standard) {
  const Stopwatch watch;
  const std::vector<Launcher> launchers = contenders(standard);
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
    if (options_.log) log_line("not tuned: {}: {}", name_of(standard.kernel->spec), error.what());
    return standard;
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
