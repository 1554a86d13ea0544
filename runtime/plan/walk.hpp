#pragma once

#include <cstdint>

#include "runtime/plan/geometry.hpp"

// What a schedule that walks adds to the geometry: a fixed set of blocks, each with a list of jobs
// and totals of its own.

namespace ropejit {

/// What every architecture gives a block unasked, and the most that a walk needs.
inline constexpr std::uint32_t kPlainSharedBytes = 48 << 10;
inline constexpr int kMostSharedBytes = 66 << 10;

/// After `deal_threads`: sets the block's shared memory, and the rows of the workspace.
void prepare_walk(const Problem& problem, const Spec& spec, Launch& launch);

/// The blocks of a walk that keep one multiprocessor's share of memory busy. More only slow it.
std::int64_t useful_blocks(const Spec& spec, const Launch& launch);

/// Shares the blocks that fit on the GPU at once among the tensors, by their present tokens.
void share_blocks(const Problem& problem, std::int64_t resident_blocks, Launch& launch);

/// Makes threads prefetch `percent` of the usual distance, and at most their own next job.
void look_ahead_of_walk(const Problem& problem, Team team, int percent, Launch& launch);

/// Sets the jobs of one launch. It `continues` the totals of an earlier one, or starts them.
void deal_jobs(bool continues, Launch& launch);

/// Turns `launch` into the one that adds up the blocks' totals. It has no blocks without totals.
void deal_totals(Launch& launch);

}  // namespace ropejit
