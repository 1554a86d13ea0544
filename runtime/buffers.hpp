#pragma once

#include <cstddef>
#include <variant>

#include "generator/words.hpp"
#include "ropejit/shift.hpp"

// The tensors of a call, listed once. Each assertion counts by size: it fails for a struct that has
// gained a tensor which the function does not visit.

namespace ropejit {

template <class Struct>
inline constexpr std::size_t kTensorsIn = sizeof(Struct) / sizeof(Tensor);

/// No fewer than a backward's call, gradients and workspace can hold.
inline constexpr std::size_t kMostBuffers = kTensorsIn<Call> + kTensorsIn<Gradients> + 1;

/// Calls `visit(Tensor&)` for each one that is given.
template <class Visit>
void for_each_buffer(Call& call, Gradients& gradients, const Visit& visit) {
  const auto each = [&](auto&... tensors) { ((tensors.given() ? visit(tensors) : void()), ...); };
  static_assert(kTensorsIn<Operand> == 4 + kVectorWords.size() && kTensorsIn<Gradient> == 4);
  for (Operand& operand : call.tensors) {
    each(operand.input, operand.output, operand.scale_tensor, operand.dynamic_scale);
    for (const VectorWord& vector : kVectorWords) each(operand.*vector.member);
  }
  for (Gradient& gradient : gradients) {
    each(gradient.output, gradient.input);
    for (const VectorWord& vector : kVectorWords) {
      if (vector.of_norm()) each(gradient.*vector.gradient);
    }
  }

  constexpr std::size_t kOthers = sizeof call.tensors + sizeof call.positions + sizeof call.split +
                                  sizeof call.scaling + sizeof call.shard;
  static_assert((sizeof call - kOthers) / sizeof(Tensor) == 6);
  each(call.coefficients.first, call.coefficients.second, call.slots);
  each(call.pages.table, call.pages.bounds, call.pages.sequences);

  static_assert(std::variant_size_v<Positions> == 4 && kTensorsIn<Linear> == 1 &&
                kTensorsIn<Packed> == 2 && kTensorsIn<Ids> == 1);
  static_assert((sizeof(Grid) - 4 * sizeof(PerAxis)) / sizeof(Tensor) == 2);
  Positions* const positions = &call.positions;
  if (auto* linear = std::get_if<Linear>(positions)) each(linear->offsets);
  if (auto* packed = std::get_if<Packed>(positions)) each(packed->cu_seqlens, packed->offsets);
  if (auto* grid = std::get_if<Grid>(positions)) each(grid->sample_sizes, grid->start_frames);
  if (auto* ids = std::get_if<Ids>(positions)) each(ids->ids);
}

template <class Visit>
void for_each_buffer(Shift& shift, const Visit& visit) {
  const auto each = [&](auto&... tensors) { ((tensors.given() ? visit(tensors) : void()), ...); };
  static_assert(kTensorsIn<Layer> == 5 &&
                (sizeof shift - 2 * sizeof(PerAxis)) / sizeof(Tensor) == 7);
  for (Layer& layer : shift.layers)
    each(layer.keys, layer.out, layer.scale_tensor, layer.dynamic_scale, layer.out_dynamic_scale);
  each(shift.frequencies, shift.by_row, shift.slots, shift.out_slots);
  each(shift.pages.table, shift.pages.bounds, shift.pages.sequences);
}

}  // namespace ropejit
