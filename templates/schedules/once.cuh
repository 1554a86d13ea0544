#pragma once

#include "schedules/overlap.cuh"
#include "schedules/teamwork.cuh"
#include ROPE_TEAM

// The schedule has a thread for each job. A Tensor's facts hold up to the next that differ.
template <int kFacts> DEVICE void run(const Params& p) {
  using T = Tensor<kFacts>;
  const u32 nth = find_place(p.first_block, blockIdx.x), block = blockIdx.x - p.first_block[nth];
  const Section& section = p.sections[nth];
  Work work;
  if constexpr (kLaneTeam) {
    const u32 thread = block * blockDim.x + threadIdx.x, slot = divide(thread, section.lanes);
    work = find_work(p, section, slot, thread - slot * section.lanes.value);
    if (work.heads == 0) return;
  } else {
    work = find_seat<T>(p, section, block);
  }
  const u32 index = kTokenTeam ? nth : find_place(section.first_group, work.head);
  if constexpr (kMixedTensors) {
    if constexpr (T::kNextUnlike < kTensorPlaces) {
      if (index >= T::kNextUnlike) return run<T::kNextUnlike>(p);
    }
  }
  if (!fetch_parameters(p, section, index)) return;
  work.head -= kTokenTeam ? 0 : section.first_group[index];
  work.heads &= p.tensors[index].heads;
  const Job<T> job{work, p, section, p.tensors[index]};
  wait_for_previous_kernel(p.early_trigger);
  Team team{};
  if constexpr (kLaneTeam) {
    process(job, team);
  } else {
    take_turns(job, team, [&](const Job<T>& part) { process(part, team); });
  }
}
