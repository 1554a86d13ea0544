#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "generator/words.hpp"

namespace ropejit {

/// A call to make up data for. A row of bench/workloads.json has the keys that `fields_of` gives:
/// most of these names, and `kernel` for the operation's canonical name.
struct Workload {
  std::string name{};
  std::string about{};
  /// What the call computes. Memory is laid out so that the planner chooses this very operation,
  /// except that `width` follows from the strides below.
  Operation operation{};
  std::int64_t batch = 1;
  std::int64_t tokens = 1;
  std::vector<std::int64_t> heads{8};  ///< Of each input.
  /// Where heads are repeated or summed: by how many, for every tensor but the first.
  std::int64_t fan = 1;
  int copied = 0;  ///< How many of the last tensors are only copied.
  /// Those are still normalised.
  bool norm_on_copied = false;
  /// Not 0: the first half of the tensors have only this many tokens, and the others the rest.
  std::int64_t first_stream = 0;
  Layout layout = Layout::bshd;  ///< Dense in this order.
  bool in_place = false;
  bool fused = false;          ///< The inputs are slices of one buffer.
  bool fused_outputs = false;  ///< So are the outputs, as in the backward of such a call.

  /// Empty: a grid that the tokens fill. With several samples each has a grid of its own.
  std::vector<std::int64_t> grid{};
  std::int64_t offset = 0;  ///< Of the first coordinate: a start frame, on a grid.
  std::int64_t token_offset = 0;
  std::int64_t sequences = 1;   ///< Packed into the tokens.
  std::int64_t table_rows = 0;  ///< 0: as many as are needed. Ids are drawn from below this.
  bool packed_table = false;    ///< cos and sin share each row.

  std::int64_t shift = 0;    ///< Elements by which each tensor is off its buffer's start.
  std::int64_t padding = 0;  ///< Unused elements after each head.
  std::int64_t channel_stride = 1;

  /// Not 0: the seed of a test's irregular data. Partners get unrelated coefficients, options that
  /// no kernel is compiled for take random values, and some indices mark padding.
  std::uint32_t scramble = 0;

  double target = 0.0;  ///< The copy ratio to reach on an H100; 0 for none.
  /// The table's bytes count towards the copy's, and it does not stay in the L2 cache.
  bool count_table = false;
};

/// The tokens of a sample that tensor `index` has.
TokenRange tokens_of(const Workload& workload, std::size_t index);

/// The heads of each output.
std::vector<std::int64_t> output_heads(const Workload& workload);

/// The table of bench/workloads.json.
const std::vector<Workload>& named_workloads();

/// All but the name, as a row of that table.
nlohmann::ordered_json fields_of(const Workload& workload);

/// Throws `Error`, listing the names, for an unknown one.
const Workload& workload_named(std::string_view name);

}  // namespace ropejit
