#include "runtime/plan/walk.hpp"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.hpp"
#include "runtime/plan/parameters.hpp"
#include "runtime/workspace.hpp"

namespace ropejit {
namespace {

/// With more than this in flight on a multiprocessor, memory serves the blocks at unequal rates.
constexpr std::int64_t kMostBytesInFlight = 64 << 10;

/// Over more steps than this, blocks drift so far apart that what one prefetches for another has
/// left the L2 cache again when it is wanted. That costs up to three tenths.
constexpr std::int64_t kMostStepsInLine = 48;

/// How far threads prefetch, in percent of the way to their block's next job. The less a step has
/// to compute, the sooner blocks drift.
int usual_distance(const Problem& problem, Team team, const kernel::WalkTensorParams& tensor) {
  if (tensor.jobs > kMostStepsInLine * tensor.blocks) return 100;
  if (problem.table.kind == TableKind::none) return 50;
  return team == Team::token ? 75 : 83;
}

/// Takes up to `most` blocks for a section's jobs.
std::int64_t count_blocks(std::int64_t most, std::int64_t jobs, const kernel::Section& section) {
  if (most == 0) return 0;
  // With no more blocks than it takes to finish in as many steps, all of them end together.
  if (jobs <= kMostStepsInLine * most) return ceil_div(jobs, ceil_div(jobs, most));
  // A block can prefetch just its own next job if each step moves on by whole tokens.
  const std::int64_t unit = section.groups.value / std::gcd(section.groups.value, section.slots);
  return most >= 16 * unit ? most - most % unit : most;
}

/// Returns the copies of the totals in shared memory. A block seats no more teams than have room
/// for one. A lone team keeps its totals in the workspace.
kernel::u32 seat_teams(const Task& task, bool whole_tokens, kernel::Section& section) {
  const kernel::u32 team_slots = whole_tokens ? section.groups.value : 1;
  const std::int64_t room =
      (kPlainSharedBytes / 4 - kernel::kScratchFloats) / workspace_pitch(task);
  const kernel::u32 teams = std::clamp(to_u32(room), 1U, section.slots / team_slots);
  section.slots = teams * team_slots;
  return teams == 1 ? 0 : teams;
}

}  // namespace

void prepare_walk(const Problem& problem, const Spec& spec, Launch& launch) {
  const bool whole_tokens = schedule_of(spec.operation).whole_tokens;
  launch.walk = {};
  auto* partials = reinterpret_cast<float*>(problem.workspace);
  kernel::u32 floats = launch.block_size * parked_values(spec);  // The copies take their place.
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    const Task& task = problem.tasks[i];
    kernel::WalkTensorParams& tensor = launch.walk.tensors[i];
    tensor.saved = view_params(task.saved);
    if (task.totals.length == 0) continue;
    tensor.copies = seat_teams(task, whole_tokens, launch.params.sections[i]);
    tensor.length = to_u32(task.totals.length);
    tensor.pitch = to_u32(workspace_pitch(task));
    std::ranges::copy(task.totals.data, tensor.totals);
    tensor.partials = partials;
    partials += workspace_rows(task) * tensor.pitch;
    floats = std::max(floats, tensor.copies * tensor.pitch);
  }
  launch.shared_bytes = (kernel::kScratchFloats + floats) * sizeof(float);
}

std::int64_t useful_blocks(const Spec& spec, const Launch& launch) {
  const TensorSpec& first = spec.operation.tensors[0];
  const Lanes lanes = lanes_of(spec.operation, first.channels);
  const std::int64_t loaded = std::int64_t{launch.block_size} * spec.knobs.heads_per_thread *
                              lanes.parts * lanes.width *
                              (size_of(first.input) + size_of(first.output));
  return std::max<std::int64_t>(kMostBytesInFlight / loaded, 1);
}

void share_blocks(const Problem& problem, std::int64_t resident_blocks, Launch& launch) {
  deal_jobs(false, launch);
  // A tensor without a norm is done in about a third of the time.
  const auto cost = [&](std::size_t i) {
    return std::int64_t{launch.walk.tensors[i].jobs} * (problem.tasks[i].normalise ? 3 : 1);
  };
  std::int64_t all_costs = 0;
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) all_costs += cost(i);

  std::fill_n(launch.params.first_block, kMaxTensors, kNever);
  launch.blocks = 0;
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    const Task& task = problem.tasks[i];
    kernel::WalkTensorParams& tensor = launch.walk.tensors[i];
    const std::int64_t share = resident_blocks * cost(i) / std::max<std::int64_t>(all_costs, 1);
    std::int64_t blocks = std::min<std::int64_t>(std::max<std::int64_t>(share, 1), tensor.jobs);
    if (task.totals.length != 0) blocks = std::min(blocks, workspace_rows(task));
    launch.params.first_block[i] = launch.blocks;
    tensor.blocks = to_u32(count_blocks(blocks, tensor.jobs, launch.params.sections[i]));
    launch.blocks += tensor.blocks;
  }
}

void look_ahead_of_walk(const Problem& problem, Team team, int percent, Launch& launch) {
  const int distance =
      std::min(usual_distance(problem, team, launch.walk.tensors[0]) * percent / 100, 100);
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    kernel::Section& section = launch.params.sections[i];
    const std::int64_t slots = std::int64_t{launch.walk.tensors[i].blocks} * section.slots;
    look_ahead(problem.tasks[i], slots / section.groups.value * distance / 100, section);
  }
}

void deal_jobs(bool continues, Launch& launch) {
  launch.walk.continues = continues ? 1 : 0;
  for (std::size_t i = 0; i < launch.lengths.size(); ++i) {
    const kernel::Section& section = launch.params.sections[i];
    launch.walk.tensors[i].jobs = blocks_for(launch, section, section.tokens);
  }
}

void deal_totals(Launch& launch) {
  launch.blocks = 0;
  for (std::size_t i = 0; i < kMaxTensors; ++i) {
    launch.walk.first_summing_block[i] = launch.blocks;
    launch.blocks += to_u32(ceil_div(launch.walk.tensors[i].pitch, kernel::kSummingColumns));
  }
  launch.block_size = kernel::kSummingColumns / 4 * kernel::kSummingRows;
  launch.shared_bytes = launch.block_size / kWarpSize * kernel::kSummingColumns * sizeof(float);
}

}  // namespace ropejit
