#pragma once

#include <string>
#include <string_view>

#include "generator/words.hpp"

// The canonical name of a kernel: words of [a-z0-9_.] joined by '-', in this order. Words in
// brackets are left out where they do not apply. Caches store these names, so a word keeps its
// meaning for good.
//
//   d128 [r64] [o128]              head_dim, rotary_dim, rotary_offset; where tensors differ, one
//                                  entry for each, with '.' between and the last for all others
//   half | interleaved | half_by_axis18.18 | interleaved_to_half | half_to_interleaved  [conj]
//   bf16[_to_e4m3][_by_fp16][_plus_fp16][_scales_4][_hadamard_after | _hadamard_before]
//                                  input, output, weight and bias dtype, dynamic scales and
//                                  transform, by tensor in the same way; under a norm, one without
//                                  a weight has none
//   linear | packed | grid | ids   [split22.21.21 | robin24.20.20]
//   cos_sin | complex | angles | matrices | frequencies | none, then .fp32 or another real dtype
//   [fractional] [per_channel] [per_head] [strided]
//   [head_scales] [two_passes] [write_back] [repeat | sum] [grouped] [slots] [page_table] [many]
//   [shift] [head_norm | token_norm] [layer | l2] [head_weights] [after] [stepwise] [backward]
//   w8                             channels per access; the name of an operation ends here
//   h4 [keep_table | stream_loads | stream_both]         heads per thread, cache hints

namespace ropejit {

constexpr std::string_view name_of(PositionKind kind) {
  return kPositionNames[static_cast<int>(kind)];
}
constexpr std::string_view name_of(TableKind kind) { return kTableNames[static_cast<int>(kind)]; }
constexpr std::string_view name_of(CacheHints hints) { return kHintNames[static_cast<int>(hints)]; }

std::string name_of(const Operation& operation);
std::string name_of(const Spec& spec);

/// Both accept exactly what `name_of` gives for something valid, and throw `Error` otherwise.
Operation parse_operation(std::string_view name);
Spec parse_spec(std::string_view name);

/// Also takes words that `name_of` would leave out, and does not validate.
Operation parse_loosely(std::string_view name);

}  // namespace ropejit
