#include "runtime/plan/geometry.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "runtime/plan/parameters.hpp"

namespace ropejit {
namespace {

/// Where tokens are adjacent in memory and heads are not, threads take 2^3 tokens before the next
/// heads.
constexpr kernel::u32 kTileShift = 3;

/// About what memory delivers to a multiprocessor within its latency. Four times as much is lost
/// from the L2 cache again before it is used.
constexpr std::int64_t kBytesAhead = 16 << 10;

/// In place, channels outside the window are where they belong already.
bool touches_window_only(const Problem& problem, const Plan& plan) {
  return plan.regime.in_place && std::ranges::all_of(problem.tasks, [](const Task& task) {
           return task.spec.channels.rotary_dim < task.head_dim() &&
                  !task.spec.changes_all_channels();
         });
}

/// The bytes from the start of the first input that the call reads without a gap. The other tensors
/// may lie between its tokens, as k and v do in a fused QKV.
std::int64_t dense_bytes(const Problem& problem, MemoryOrder order) {
  constexpr std::int64_t kWidestGap = 64 << 10;  // Less than a page, so that it is mapped.
  const View& view = problem.tasks[0].input;
  const std::int64_t head = problem.tasks[0].head_dim() * size_of(view.dtype);
  if (view.channel_stride != size_of(view.dtype) || view.group_size != 0) return 0;
  std::int64_t others = 0;
  for (const Task& task : std::span(problem.tasks.begin() + 1, problem.tasks.end()))
    others += task.input.heads * task.head_dim() * size_of(task.input.dtype);
  std::array steps{std::pair{view.heads, view.head_stride},
                   std::pair{view.tokens, view.token_stride},
                   std::pair{view.batch, view.batch_stride}};
  if (order == MemoryOrder::sbhd) std::swap(steps[1], steps[2]);
  std::int64_t bytes = head;
  for (const auto& [count, stride] : steps) {
    if (count > 1 && (stride < bytes || stride - bytes > std::min(others, kWidestGap))) break;
    bytes += (count - 1) * stride;
  }
  return bytes;
}

/// No earlier thread prefetches for the first blocks, and they take half a microsecond to find
/// their work. So each multiprocessor begins by prefetching a piece of what they will read.
void prefetch_start(const Problem& problem, const Plan& plan, int multiprocessors,
                    kernel::Params& params) {
  params.start = problem.tasks[0].input.data;
  const bool wanted = reinterpret_cast<std::uintptr_t>(params.start) % 16 == 0 &&
                      problem.tasks[0].rows() * working_heads(problem.tasks[0]) != 0 &&
                      !touches_window_only(problem, plan);
  const std::int64_t bytes = wanted ? dense_bytes(problem, plan.regime.order) : 0;
  params.start_pieces =
      to_u32(std::min<std::int64_t>(bytes / kernel::kStartPieceBytes, multiprocessors));
}

/// Returns the slots that a token of the tensor takes.
kernel::u32 deal_groups(const Spec& spec, const Lanes& lanes, kernel::TensorParams& tensor) {
  const kernel::u32 per_thread = spec.knobs.heads_per_thread;
  tensor.groups = (tensor.heads + per_thread - 1) / per_thread;
  tensor.rounds = 1;
  const Schedule schedule = schedule_of(spec.operation);
  if (!schedule.whole_tokens) return tensor.groups;
  const kernel::u32 most = most_groups(spec.operation, lanes);
  if (tensor.groups > most) {
    if (per_thread > 1) {
      fail(ErrorCode::unsupported, "{} heads of one token do not fit a block at {} per thread",
           tensor.heads, per_thread);
    }
    tensor.rounds = to_u32(ceil_div(tensor.groups, most));
    tensor.groups = most;
  }
  if (schedule.team != Team::token) return tensor.groups;
  return to_u32(ceil_div(std::int64_t{tensor.groups} * lanes.threads, kernel::kTokenSlotThreads));
}

/// A block has whole tokens: about the wanted threads' worth, or more where that fills warps
/// better.
void seat_tokens(Launch& launch) {
  const auto sections = std::span(launch.params.sections, launch.lengths.size());
  kernel::u32 team = 1;
  for (const kernel::Section& section : sections) {
    team = std::max(team, to_u32(ceil_div(std::int64_t{section.groups.value} * kWarpSize,
                                          kWarpSize / section.lanes.value)));
  }
  kernel::u32 threads = std::max(launch.block_size / team, 1U) * team;
  while (-threads % kWarpSize > threads / 8 && threads + team <= kMaxBlockSize) threads += team;
  launch.block_size = to_u32(round_up(threads, kWarpSize));
  launch.shared_bytes = kernel::kScratchFloats * sizeof(float);
  for (kernel::Section& section : sections) {
    const kernel::u32 slots = launch.block_size / kWarpSize * (kWarpSize / section.lanes.value);
    section.slots = slots - slots % section.groups.value;
  }
}

}  // namespace

std::int64_t deal_threads(const Problem& problem, const Plan& plan, Knobs knobs,
                          const Dealing& dealing, Launch& launch) {
  const std::int64_t max_threads = dealing.max_threads;
  const Team team = schedule_of(plan.operation).team;
  const bool window_only = touches_window_only(problem, plan);
  const bool whole_tokens = schedule_of(plan.operation).whole_tokens;
  // A small kernel takes tokens in one order, and prefetches nothing for later threads.
  const MemoryOrder order = knobs.small ? MemoryOrder::bshd : plan.regime.order;
  std::int64_t most_tokens = kMaxTokens;
  launch.lengths = {};
  launch.block_size = dealing.block_size;
  launch.shared_bytes = 0;
  for (std::size_t i = 0; i < problem.tasks.size();) {
    const Task& leader = problem.tasks[i];
    const Lanes lanes = lanes_of(plan.operation, leader.spec.channels);
    kernel::Section& section = launch.params.sections[launch.lengths.size()];
    std::fill(std::fill_n(section.first_group, i, 0), std::end(section.first_group), kNever);
    kernel::u32 groups = 0;
    std::int64_t token_bytes = 0;
    do {
      const View& input = problem.tasks[i].input;
      section.first_group[i] = groups;
      groups += deal_groups({plan.operation, knobs}, lanes, launch.params.tensors[i]);
      token_bytes += input.heads * leader.head_dim() * size_of(input.dtype);
    } while (++i < problem.tasks.size() && problem.tasks[i].input.tokens == leader.input.tokens &&
             shares_section(plan.operation, leader.spec, problem.tasks[i].spec));

    const kernel::u32 threads = team == Team::token ? kernel::kTokenSlotThreads
                                : window_only       ? lanes.rotary
                                                    : lanes.threads;
    launch.lengths.push_back(groups == 0 ? 0 : leader.input.tokens);
    section.lanes = make_divisor(threads);
    section.groups = make_divisor(groups);
    section.slots = team == Team::head ? launch.block_size / kWarpSize * (kWarpSize / threads) : 0;
    const std::int64_t token_threads = std::int64_t{section.groups.value} * threads;
    const bool tiled = order == MemoryOrder::bhsd && !whole_tokens &&
                       (token_threads << kTileShift) <= max_threads / 2;
    section.tile_shift = tiled ? kTileShift : 0;
    section.batch_is_inner = order == MemoryOrder::sbhd ? 1 : 0;
    // A prefetch brings whole lines, with the channels around the window.
    const std::int64_t window = window_only || knobs.small ? 0
                                                           : kBytesAhead * dealing.multiprocessors *
                                                                 dealing.lookahead / 100;
    look_ahead(leader, window / std::max<std::int64_t>(token_bytes, 1), section);
    if (leader.rows() * token_threads > max_threads) {
      most_tokens = std::clamp<std::int64_t>(max_threads / token_threads, 1, most_tokens);
    }
  }
  prefetch_start(problem, plan, dealing.multiprocessors, launch.params);
  if (whole_tokens) seat_tokens(launch);
  return most_tokens;
}

void look_ahead(const Task& leader, std::int64_t tokens, kernel::Section& section) {
  const kernel::u32 distance = to_u32(tokens);
  const kernel::u32 batch = to_u32(leader.input.batch);
  const kernel::u32 length = to_u32(leader.input.tokens);
  const bool by_sample = section.batch_is_inner == 0;
  const bool useful = tokens >= (by_sample ? 1 : batch) && tokens < leader.rows();
  section.tokens_ahead = !useful ? 0 : by_sample ? distance % length : distance / batch;
  section.samples_ahead = useful && by_sample ? distance / length : 0;
  section.length = length;
  section.wrap = by_sample ? 1 : batch;
  section.end_sample = useful ? batch : 0;
}

std::uint32_t blocks_for(const Launch& launch, const kernel::Section& section,
                         std::int64_t tokens) {
  const std::int64_t tile = std::int64_t{1} << section.tile_shift;
  const kernel::u32 slots = to_u32(((tokens + tile - 1) & -tile) * section.groups.value);
  if (section.slots != 0) return (slots + section.slots - 1) / section.slots;
  return (slots * section.lanes.value + launch.block_size - 1) / launch.block_size;
}

}  // namespace ropejit
