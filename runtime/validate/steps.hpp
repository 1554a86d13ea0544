#pragma once

#include <algorithm>

#include "runtime/problem.hpp"
#include "runtime/validate/arguments.hpp"

// The parts of `resolve`, in the order in which they run.

namespace ropejit {

/// Which dimensions of a four-dimensional shape hold batch, tokens and heads.
struct Dimensions {
  int batch, tokens, heads;
};

constexpr Dimensions dimensions_of(Layout layout) {
  if (layout == Layout::bhsd) return {0, 2, 1};
  return layout == Layout::sbhd ? Dimensions{1, 0, 2} : Dimensions{0, 1, 2};
}

constexpr Name operand_name(std::size_t index, const char* field) {
  return {field, "tensors", index};
}
constexpr Name gradient_name(std::size_t index, const char* field) {
  return {field, "gradients", index};
}

inline bool only_normalises(const Call& call) {
  return call.norm.scope != NormScope::none && !call.coefficients.first.given() &&
         !call.coefficients.second.given();
}

inline bool has_norm(const Problem& problem) {
  return std::ranges::any_of(problem.tasks,
                             [](const Task& task) { return task.spec.norm != NormScope::none; });
}

/// After the views of operand `index`.
void resolve_scale(const Operand& operand, std::size_t index, Arguments& arguments,
                   Problem& problem);

/// Takes in the operand's dynamic scales, whose shape the caller then reads.
const Array& take_dynamic_scale(const Operand& operand, std::size_t index, Arguments& arguments,
                                const Task& task);
void resolve_sequence_scales(const Array& scales, Task& task);
/// After all tasks have their dynamic scales.
void resolve_scaling(const DynamicScaling& scaling, Problem& problem);

/// After all views. Sets the slots and the page table.
void resolve_slots(const Call& call, Arguments& arguments, Problem& problem);

/// For a call that writes to no cache.
void refuse_unused_pages(const Call& call);

/// Sets batch, tokens, the norm, the slots, and all of each task but its window.
void resolve_operands(const Call& call, Arguments& arguments, Problem& problem);
void resolve_gradients(const Call& forward, const Gradients& gradients, Arguments& arguments,
                       Problem& problem);

/// Their parts: whether a task with its input is rotated and normalised; the norm and the vectors
/// of all tasks; and the gradients of those.
void resolve_treatment(const Call& call, std::size_t index, Task& task);
void resolve_norm(const Call& call, Arguments& arguments, Problem& problem);
void resolve_totals(const Call& forward, const Gradients& gradients, Arguments& arguments,
                    Problem& problem);

/// Sets the table and the rotated window.
void resolve_coefficients(const Call& call, Arguments& arguments, Problem& problem);

/// Sets the axes and the placement.
void resolve_positions(const Call& call, Arguments& arguments, Problem& problem);

bool has_unseen_indices(const Problem& problem);

/// Refuses positions that the host can see and that miss the table. Reads grids on the host.
void check_visible_positions(const Problem& problem);

}  // namespace ropejit
