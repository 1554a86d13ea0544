#pragma once

#include <cstdint>

#include "generator/spec.hpp"

// Who works together. `team_of` and `schedule_of` are the only code that infers this from what a
// kernel computes: the planner, the variants and the tuner go by the schedule alone.

namespace ropejit {

/// The threads that exchange values, as for a sum.
enum class Team : std::uint8_t {
  lane,  ///< A thread needs no other.
  head,  ///< The threads of one head, which lie in one warp.
  token  ///< The threads of all heads of one token, which lie in one block.
};

struct Schedule {
  Team team = Team::lane;
  /// A fixed set of blocks walks over the tokens, and each block keeps totals over its own.
  bool walks = false;
  /// A block holds all heads of its tokens: for their sum, or so that a thread that walks keeps to
  /// its heads' totals.
  bool whole_tokens = false;

  /// Otherwise the order of totals over tokens depends on the block size.
  [[nodiscard]] bool takes_any_block_size() const { return !walks; }
  /// Otherwise the order of a sum depends on the heads per thread.
  [[nodiscard]] bool takes_any_heads_per_thread() const { return team != Team::token && !walks; }
};

inline Team team_of(NormScope norm) {
  if (norm == NormScope::none) return Team::lane;
  return norm == NormScope::per_head ? Team::head : Team::token;
}

inline Schedule schedule_of(const Operation& operation) {
  Team team = team_of(operation.shared_norm());
  if (team == Team::lane && (operation.finds_scales() || operation.has_hadamard()))
    team = Team::head;
  return {team, operation.backward,
          team == Team::token || (operation.backward && operation.head_vectors)};
}

inline constexpr int kWarpSize = 32;
/// Every kernel is compiled for blocks of up to this many threads.
inline constexpr int kMaxBlockSize = 512;

/// How the channels of a head are dealt to threads. The kernel and the planner both follow it.
/// `width`, `parts` and `run` are the same for all tensors of a call.
struct Lanes {
  int width;    ///< Channels per access; at most the operation's.
  int parts;    ///< Accesses that a lane makes in a head: 1 or 2.
  int run;      ///< Neighbouring pairs of a lane that are sure to share an axis.
  int rotary;   ///< Lanes that rotate; they come first.
  int total;    ///< With those that only copy.
  int threads;  ///< Threads per head: `total`, but in a team at most a warp.
};
Lanes lanes_of(const Operation& operation, const Channels& channels);

/// `Lanes::run`, for accesses of `width` channels.
int run_of(const Operation& operation, const Channels& channels, int width);

/// Whether tensors `first` and `second` share their blocks, given the same tokens. They then read
/// each row of the table once.
bool shares_section(const Operation& operation, const TensorSpec& first, const TensorSpec& second);

/// The values that each thread of a walk keeps in shared memory: its weights, where they differ
/// by head and are the same for all its jobs.
int parked_values(const Spec& spec);

/// The groups of heads that fit in a block.
int most_groups(const Operation& operation, const Lanes& lanes);

/// Whether a kernel can serve tensors of up to `heads` heads. A block of whole tokens must hold all
/// of them at once, except in the slow kernel with one head per thread.
bool can_serve(const Spec& spec, std::int64_t heads);

}  // namespace ropejit
