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

/// Refuses a last size that no head can have.
std::uint16_t head_dim_of(const Array& array);

/// Reads a cache, which if `paged` must have a dimension of pages.
void read_cache(const Array& array, Layout layout, bool paged, std::int64_t head_dim, View& view);

/// Reads dynamic scales that lie as the rows of `scaled` do. Returns how many a head has.
std::uint8_t read_token_scales(const Array& array, Layout layout, const View& scaled,
                               std::int64_t head_dim, View& view);

/// After the task's views. `owner` names its operand. True if there is a scale for each head.
bool resolve_scale(double scale, const Tensor& scale_tensor, Name owner, Arguments& arguments,
                   Task& task);

/// Refuses a dynamic scale that the task cannot have.
void check_dynamic_scale(Name name, bool has_given_scale, const Task& task);
void resolve_sequence_scales(const Array& scales, Task& task);
/// After all tasks have their dynamic scales.
void resolve_scaling(const DynamicScaling& scaling, Problem& problem);

/// After all views. Sets the slots and the page table.
void resolve_slots(const Call& call, Arguments& arguments, Problem& problem);

/// Reads [tokens] or [batch, tokens], whatever the sizes.
IndexView read_slots(const Tensor& tensor, Name name, Arguments& arguments);

/// Reads indices with an entry for each of so many tokens of each sample.
IndexView read_by_token(const Tensor& tensor, Name name, std::int64_t batch, std::int64_t tokens,
                        Arguments& arguments);

/// Sets the page table, if there is one, for so many slots of each sample.
void resolve_pages(const Pages& given, std::int64_t tokens, Arguments& arguments, Problem& problem);

/// For a call that writes to no cache.
void refuse_unused_pages(const Call& call);

/// Sets batch, tokens, the norm, the slots, and all of each task but its window.
void resolve_operands(const Call& call, Arguments& arguments, Problem& problem);
void resolve_gradients(const Call& forward, const Gradients& gradients, Arguments& arguments,
                       Problem& problem);

/// Steps of those two. They set a task's stages once it has its input, then the norm with all
/// weights and biases, and then the gradients of those.
void resolve_treatment(const Call& call, std::size_t index, Task& task);
void resolve_norm(const Call& call, Arguments& arguments, Problem& problem);
void resolve_totals(const Call& forward, const Gradients& gradients, Arguments& arguments,
                    Problem& problem);

/// Refuses a head_dim that has no such transform. `name` is that of the task's input.
void set_hadamard(Hadamard place, Name name, Task& task);

const Array& take_workspace(const Tensor& workspace, std::int64_t needed, Arguments& arguments);

/// Sets the table and the rotated window.
void resolve_coefficients(const Call& call, Arguments& arguments, Problem& problem);

/// Sets the axes and the placement.
void resolve_positions(const Call& call, Arguments& arguments, Problem& problem);

/// The same for a shift, whose distances are `by` or else the call's ids.
void resolve_distances(const Call& call, const PerAxis& by, Arguments& arguments, Problem& problem);

bool has_unseen_indices(const Problem& problem);

/// Refuses positions that the host can see and that miss the table. Reads grids on the host.
void check_visible_positions(const Problem& problem);

}  // namespace ropejit
