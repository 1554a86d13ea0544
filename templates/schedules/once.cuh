#pragma once

#include "schedules/overlap.cuh"
#include "schedules/teamwork.cuh"
#include "stages/slots.cuh"
#include ROPE_TEAM

// The schedule has a thread for each job. A Tensor's facts hold up to the next that differ.
template <int kFacts> DEVICE void run(const Params& p) {
  using T = Tensor<kFacts>;
  const u32 own = kShift ? blockIdx.x - p.check_blocks : blockIdx.x;
  const u32 nth = kOneSection ? 0 : find_place(p.first_block, own);
  const u32 block = kOneSection ? own : own - p.first_block[nth];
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
  wait_for_previous_kernel(p.early_trigger);
  if constexpr (kIndexedRows) {
    bool has_slot = p.tensors[index].indexed && work.heads != 0;
    if constexpr (kTwoPasses) {
      has_slot = has_slot && p.pass != kClear;  // That pass runs even without a token.
    }
    if (has_slot) load_slot(p, work);
  }
  const Job<T> job{work, p, section, p.tensors[index]};
  Team team{};
  if constexpr (kLaneTeam) {
    process(job, team);
  } else {
    take_turns(job, team, [&](const Job<T>& part) { process(part, team); });
  }
}
