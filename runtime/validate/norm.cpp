#include <bit>
#include <cmath>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {
namespace {

void resolve_settings(const Call& call, Problem& problem) {
  const Norm& norm = call.norm;
  const auto is_weighted = [](const Operand& operand) { return operand.norm_weight.given(); };
  if (norm.weight_offset != 0.0 && std::ranges::none_of(call.tensors, is_weighted))
    refuse("norm_offset is {}, but no tensor has a norm_weight; give both or neither",
           norm.weight_offset);
  if (norm.scope == NormScope::none) {
    if (norm.epsilon != Norm{}.epsilon || norm.kind != Norm{}.kind || norm.after_rotation)
      refuse("the norm's epsilon, kind or order is set, but its scope is none");
    return;
  }
  const double epsilon = norm.epsilon * (norm.kind == NormKind::l2 ? norm.epsilon : 1.0);
  if (!(norm.epsilon >= 0.0) || !std::isfinite(static_cast<float>(epsilon))) {
    refuse("the norm's epsilon is {}, but must be finite and not negative", norm.epsilon);
  }
  if (!std::isfinite(static_cast<float>(norm.weight_offset))) {
    refuse("the norm's weight offset is {}, but must be finite", norm.weight_offset);
  }
  problem.epsilon = norm.epsilon;
  problem.weight_offset = norm.weight_offset;
}

/// A norm per head has vectors for each head if any of them is that long.
bool has_head_vectors(const Call& call, const Problem& problem) {
  if (call.norm.scope != NormScope::per_head) return false;
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    const Task& task = problem.tasks[i];
    for (const VectorWord& vector : kVectorWords) {
      const Tensor& given = call.tensors[i].*vector.member;
      if (!given.given() || !vector.of_norm() || task.input.heads < 2) continue;
      double elements = 1;
      for (const std::int64_t size : given.shape) elements *= static_cast<double>(size);
      if (elements == static_cast<double>(task.input.heads * task.head_dim())) return true;
    }
  }
  return false;
}

void check_shape(const Array& array, const VectorWord& vector, const Problem& problem,
                 const Task& task) {
  const std::int64_t length =
      vector.of_norm() ? task.vector_length(problem.operation) : task.head_dim();
  if (array.elements == length && array.dense()) return;
  const char* const norm = problem.operation.head_vectors
                               ? ", as the call has vectors for each head"
                           : task.spec.norm == NormScope::per_head ? " for a norm per head"
                                                                   : " for a norm across heads";
  refuse("{} has shape {}, but must be dense with {} elements{}", array.name, array.shape(), length,
         vector.of_norm() ? norm : "");
}

void resolve_vector(const Operand& operand, const VectorWord& vector, std::size_t index,
                    Arguments& arguments, Problem& problem) {
  const Tensor& given = operand.*vector.member;
  if (!given.given()) return;
  Task& task = problem.tasks[index];
  const Name name = operand_name(index, kWords[vector.row].keyword);
  if (!(vector.of_norm() ? task.normalise : task.rotate)) {
    refuse("{} is given, but needs {}", name,
           vector.of_norm() ? "a norm and a tensor that rotates, or a norm for this tensor"
                            : "a tensor that rotates");
  }
  const Array& array = arguments.read(given, name, kRealTypes);
  check_shape(array, vector, problem, task);
  task.vectors[vector.place] = array.data;
  task.spec.vectors[vector.place] = array.dtype;
}

/// A tensor that lacks a vector is compiled for its neighbour's type of it, so that leaving a
/// vector out needs no other kernel.
void share_vector_types(Problem& problem) {
  for (const VectorWord& vector : kVectorWords) {
    std::optional<DType> dtype;
    for (std::size_t i = problem.tasks.size(); i-- > 0;) {
      if (const auto own = problem.tasks[i].spec.vectors[vector.place]) dtype = own;
    }
    // With no weight at all, the type is the forward's input's, which `backward_of` can predict.
    const TensorSpec& first = problem.tasks[0].spec;
    if (!dtype && vector.place == kernel::kWeight)
      dtype = problem.operation.backward ? first.output : first.input;
    for (Task& task : problem.tasks) {
      if (const auto own = task.spec.vectors[vector.place]) dtype = own;
      if (!vector.of_norm() || task.spec.norm != NormScope::none)
        task.spec.vectors[vector.place] = dtype;
    }
  }
}

}  // namespace

void set_hadamard(Hadamard place, Name name, Task& task) {
  if (place != Hadamard::none && !std::has_single_bit(task.spec.channels.head_dim))
    refuse("{} has head_dim {}, but hadamard needs a power of two", name, task.head_dim());
  task.spec.hadamard = place;
}

void resolve_treatment(const Call& call, std::size_t index, Task& task) {
  const Operand& operand = call.tensors[index];
  const bool has_norm = call.norm.scope != NormScope::none;
  if (operand.normalise.value_or(false) && !has_norm)
    refuse("{} is set, but the call has no norm", operand_name(index, "normalise"));
  task.normalise = has_norm && operand.normalise.value_or(operand.rotate);
  task.rotate = operand.rotate && !only_normalises(call);
  set_hadamard(operand.hadamard, operand_name(index, "input"), task);
  if (operand.hadamard == Hadamard::before && has_norm)
    refuse("hadamard is 'before', which excludes a norm; make a call for each");
  // A tensor that is only copied is compiled like its neighbours, and so needs no other kernel.
  task.spec.norm = task.normalise || task.only_copies() ? call.norm.scope : NormScope::none;
  if (task.normalise && call.norm.scope == NormScope::across_heads &&
      task.input.heads > kMaxHeadsUnderOneNorm) {
    refuse("{} has {} heads, but a norm across heads takes at most {}",
           operand_name(index, "input"), task.input.heads, kMaxHeadsUnderOneNorm);
  }
}

void resolve_norm(const Call& call, Arguments& arguments, Problem& problem) {
  resolve_settings(call, problem);
  if (only_normalises(call) && std::ranges::none_of(problem.tasks, &Task::normalise))
    refuse("the call has no coefficients and normalises no tensor; say which ones have the norm");
  Operation& operation = problem.operation;
  if (has_norm(problem)) {
    operation.norm_kind = call.norm.kind;
    operation.norm_after = call.norm.after_rotation && !only_normalises(call);
    operation.head_vectors = has_head_vectors(call, problem);
  }
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    for (const VectorWord& vector : kVectorWords) {
      if (vector.of_norm() || !operation.backward)
        resolve_vector(call.tensors[i], vector, i, arguments, problem);
    }
  }
  share_vector_types(problem);
}

void resolve_totals(const Call& forward, const Gradients& gradients, Arguments& arguments,
                    Problem& problem) {
  for (std::size_t i = 0; i < problem.tasks.size(); ++i) {
    for (const VectorWord& vector : kVectorWords) {
      if (!vector.of_norm() || !(gradients[i].*vector.gradient).given()) continue;
      const Name name = gradient_name(i, kWords[vector.row].keyword);
      const Tensor& own = forward.tensors[i].*vector.member;
      if (!own.given())
        refuse("{} is given, but the operand has no {}", name, lowercase(vector.type));
      const Array& array = arguments.write(gradients[i].*vector.gradient, name, {own.dtype});
      Task& task = problem.tasks[i];
      check_shape(array, vector, problem, task);
      task.totals.data[vector.place] = array.data;
      task.totals.length = array.elements;
    }
  }
}

}  // namespace ropejit
