#include "runtime/shift.hpp"

#include <span>

#include "generator/name.hpp"
#include "runtime/validate/shift.hpp"

namespace ropejit {

void run_shift(Engine& engine, const Shift& shift, const Tensor& workspace, Stream stream) {
  const std::vector<Problem> problems = resolve_shift(shift, workspace);
  // What a later problem would be refused for must not leave the earlier layers shifted.
  for (const Problem& later : std::span(problems).subspan(1)) {
    if (!has_work(later)) continue;
    if (later.device == kHost || engine.options().check) engine.check_values(later, stream);
    if (later.device != kHost && later.tasks[0].spec.needs_whole_head())
      validate_whole_heads(make_plan(later).operation);
  }
  for (const Problem& problem : problems) engine.run(problem, stream);
}

void Runtime::shift(const Shift& shift, const Tensor& workspace, Stream stream) {
  run_shift(*engine_, shift, workspace, stream);
}

std::string kernel_name(const Shift& shift) {
  return name_of(make_plan(first_problem(shift)).operation);
}

}  // namespace ropejit
