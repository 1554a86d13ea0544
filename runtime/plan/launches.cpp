#include "runtime/plan/launches.hpp"

#include <algorithm>
#include <utility>

#include "runtime/host/locate.hpp"
#include "runtime/plan/parameters.hpp"
#include "runtime/plan/walk.hpp"

namespace ropejit {

Launches::Launches(const Problem& problem, const Plan& plan, Knobs knobs, const Dealing& dealing)
    : problem_(problem),
      schedule_(schedule_of(plan.operation)),
      lookahead_(dealing.lookahead),
      samples_per_launch_(problem.batch) {
  if (dealing.clears) launch_.params = {};
  fill_params(problem, launch_.params);
  launch_.params.early_trigger = launch_.walk.early_trigger = 0;
  if (launch_.params.positions.grid_per_sample != 0) samples_per_launch_ = kernel::kInlineSamples;
  tokens_per_launch_ = deal_threads(problem, plan, knobs, dealing, launch_);
  if (!schedule_.walks) return;
  const Spec spec{plan.operation, knobs};
  prepare_walk(problem, spec, launch_);
  most_walking_blocks_ = dealing.multiprocessors * useful_blocks(spec, launch_);
}

void Launches::share_out(std::int64_t resident_blocks) {
  // The first launch is the largest, and later ones keep its blocks and rows of the workspace.
  deal_tokens(std::min(samples_per_launch_, problem_.batch), 0);
  share_blocks(problem_, std::min(resident_blocks, most_walking_blocks_), launch_);
  look_ahead_of_walk(problem_, schedule_.team, lookahead_, launch_);
}

std::int64_t Launches::visited(std::int64_t tokens) const {
  return launch_.params.pass == kernel::kClear ? 1 : tokens;
}

void Launches::deal_tokens(std::int64_t samples, std::int64_t first) {
  for (std::size_t i = 0; i < launch_.lengths.size(); ++i) {
    kernel::Section& section = launch_.params.sections[i];
    const std::int64_t tokens = visited(launch_.lengths[i]);
    section.inner = make_divisor(section.batch_is_inner != 0 ? samples : tokens);
    section.first_token = to_u32(first);
    section.tokens =
        to_u32(std::clamp<std::int64_t>(samples * tokens - first, 0, tokens_per_launch_));
  }
}

void Launches::start_samples() {
  kernel::Params& params = launch_.params;
  samples_ = std::min(samples_per_launch_, problem_.batch - next_sample_);
  params.first_sample = to_u32(next_sample_);
  if (problem_.placement.kind == PositionKind::grid && grid_is_visible(problem_.placement)) {
    for (std::int64_t i = 0; i < (params.positions.grid_per_sample != 0 ? samples_ : 1); ++i) {
      fill_grid(problem_, next_sample_ + i, params.grids[i]);
    }
  }
  next_sample_ += samples_;
  next_token_ = 0;
}

void Launches::deal_checks() {
  kernel::Params& params = launch_.params;
  params.check_blocks = 0;
  if (!problem_.unseen_indices || next_token_ != 0 || params.pass != kernel::kWrite) return;
  params.check.tokens = to_u32(samples_ * problem_.tokens);
  const Placement& placement = problem_.placement;
  const std::int64_t bounds = placement.kind == PositionKind::packed ? placement.indices.items : 0;
  const kernel::u32 threads = std::max(params.check.tokens, to_u32(bounds));
  params.check_blocks = (threads + launch_.block_size - 1) / launch_.block_size;
}

bool Launches::next() {
  while (!next_in_pass()) {
    if (launch_.params.pass == kernel::kWrite) return false;
    ++launch_.params.pass;
    next_sample_ = samples_ = next_token_ = 0;
  }
  return true;
}

bool Launches::next_in_pass() {
  const std::int64_t longest = visited(std::ranges::max(launch_.lengths));
  if (next_token_ >= samples_ * longest) {
    if (next_sample_ == problem_.batch || longest == 0) return false;
    start_samples();
  }
  deal_checks();
  deal_tokens(samples_, next_token_);
  next_token_ += tokens_per_launch_;
  if (schedule_.walks) {
    deal_jobs(std::exchange(started_, true), launch_);
    return launch_.blocks != 0;
  }
  launch_.blocks = 0;
  std::fill_n(launch_.params.first_block, kMaxTensors, kNever);
  for (std::size_t i = 0; i < launch_.lengths.size(); ++i) {
    const kernel::Section& section = launch_.params.sections[i];
    launch_.params.first_block[i] = launch_.blocks;
    launch_.blocks += blocks_for(launch_, section, section.tokens);
  }
  return true;
}

bool Launches::is_followed() const {
  if (launch_.params.pass != kernel::kWrite) return std::ranges::max(launch_.lengths) != 0;
  return schedule_.walks && std::ranges::any_of(problem_.tasks, [](const Task& task) {
           return task.totals.length != 0;
         });
}

bool Launches::next_totals() {
  if (!schedule_.walks) return false;
  deal_totals(launch_);
  launch_.params.check_blocks = 0;
  return launch_.blocks != 0;
}

}  // namespace ropejit
