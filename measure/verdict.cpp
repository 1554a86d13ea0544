#include "measure/verdict.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <stdexcept>
#include <thread>

#include "base/dtype.hpp"
#include "runtime/host/reference.hpp"
#include "runtime/host/scalar.hpp"

namespace ropejit {
namespace {

void merge(Verdict& into, const Verdict& part) {
  into.elements += part.elements;
  into.wrong += part.wrong;
  into.largest_error = std::max(into.largest_error, part.largest_error);
  into.share_of_bound = std::max(into.share_of_bound, part.share_of_bound);
  if (into.first_fault.empty()) into.first_fault = part.first_fault;
}

bool within_bound(const char* found, DType dtype, const Exact& exact, Verdict& verdict) {
  const double value = load_real(found, dtype);
  const double wanted = saturated(dtype, exact.value);
  if (value == wanted || (std::isnan(value) && std::isnan(wanted))) return true;
  const double error = std::abs(value - wanted);
  const double bound = allowed_error(dtype, exact);
  verdict.largest_error = std::max(verdict.largest_error, error);
  verdict.share_of_bound = std::max(verdict.share_of_bound, error / bound);
  return error <= bound;
}

/// Judges elements of one written buffer, and puts back what each was before the run. What then
/// still differs from the sample was written without leave.
class Examiner {
 public:
  Examiner(const Sample& sample, Results& results, const char* inside, DType dtype)
      : dtype_(dtype) {
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (!sample.buffers[i].holds(inside)) continue;
      before_ = sample.buffers[i].bytes.data();
      after_ = results[i].data();
    }
    if (after_ == nullptr) throw std::logic_error("an output lies in no written buffer");
  }

  /// `place` points into the sample. `where` gives its description, when one is needed.
  template <class Where>
  void examine(const char* place, const Exact& exact, const char* kept, Where where) {
    char* found = after_ + (place - before_);
    const int bytes = size_of(dtype_);
    ++verdict.elements;
    if (kept != nullptr ? std::memcmp(found, kept, bytes) != 0
                        : !within_bound(found, dtype_, exact, verdict)) {
      if (verdict.wrong++ == 0)
        verdict.first_fault =
            fmt::format("{} is {}, not {}", where(), load_real(found, dtype_), exact.value);
    }
    std::memcpy(found, place, bytes);
  }

  Verdict verdict;

 private:
  DType dtype_;
  const char* before_ = nullptr;
  char* after_ = nullptr;
};

struct Share {
  Verdict verdict;
  Reference::Gradients gradients;
};

Verdict judge_scales(const Sample& sample, Results& results, const Reference& reference,
                     const Task& task, std::int64_t row) {
  Examiner examiner(sample, results, task.found.data, DType::fp32);
  for (std::int64_t head = 0; head < task.output.heads; ++head) {
    for (int block = 0; block < task.spec.scale_blocks; ++block) {
      const char* place = reference.scale_destination(head, block);
      if (place == nullptr) continue;
      examiner.examine(place, reference.scale(head, block), nullptr, [&] {
        return fmt::format("the scale of row {}, head {}, block {}", row, head, block);
      });
    }
  }
  return examiner.verdict;
}

Verdict judge_input(const Sample& sample, Results& results, const Reference& reference,
                    const Task& task, std::int64_t row) {
  const View& input = task.input;
  Examiner examiner(sample, results, input.data, input.dtype);
  for (std::int64_t head = 0; head < input.heads; ++head) {
    const char* start = input.head(row / input.tokens, row % input.tokens, head);
    for (std::int64_t c = 0; c < task.head_dim(); ++c) {
      examiner.examine(start + c * input.channel_stride, reference.unscaled(head, c),
                       reference.kept(head, c), [&] {
                         return fmt::format("what is written back to row {}, head {}, channel {}",
                                            row, head, c);
                       });
    }
  }
  return examiner.verdict;
}

Share judge_tokens(const Sample& sample, Results& results, const Problem& problem,
                   std::size_t index, std::int64_t begin, std::int64_t end) {
  const Task& task = problem.tasks[index];
  Reference reference(problem, task);
  Examiner examiner(sample, results, task.output.data, task.output.dtype);
  Verdict others;
  for (std::int64_t row = begin; row < end; ++row) {
    reference.compute(row / task.input.tokens, row % task.input.tokens);
    if (task.found.heads != 0) merge(others, judge_scales(sample, results, reference, task, row));
    if (task.write_back) merge(others, judge_input(sample, results, reference, task, row));
    for (std::int64_t head = 0; head < task.output.heads; ++head) {
      const char* start = reference.destination(head);
      for (std::int64_t c = 0; c < task.head_dim() && start != nullptr; ++c) {
        examiner.examine(start + c * task.output.channel_stride, reference.result(head, c),
                         reference.kept(head, c), [&] {
                           return fmt::format("tensor {}, sample {}, token {}, head {}, channel {}",
                                              index, row / task.input.tokens,
                                              row % task.input.tokens, head, c);
                         });
      }
    }
  }
  merge(examiner.verdict, others);
  return {examiner.verdict, reference.gradients()};
}

Verdict judge_task(const Sample& sample, Results& results, const Problem& problem,
                   std::size_t index) {
  const Task& task = problem.tasks[index];
  const std::int64_t rows = task.rows();
  const std::int64_t workers =
      std::clamp<std::int64_t>(rows / 256, 1, std::max(std::thread::hardware_concurrency(), 1U));
  std::vector<std::future<Share>> shares;
  for (std::int64_t w = 0; w < workers; ++w) {
    shares.push_back(std::async(workers > 1 ? std::launch::async : std::launch::deferred, [&, w] {
      return judge_tokens(sample, results, problem, index, rows * w / workers,
                          rows * (w + 1) / workers);
    }));
  }
  Verdict verdict;
  Reference::Gradients sums;
  for (auto& future : shares) {
    const Share share = future.get();
    merge(verdict, share.verdict);
    for (int vector = 0; vector < kernel::kVectors; ++vector) {
      sums[vector].resize(share.gradients[vector].size());
      std::ranges::transform(sums[vector], share.gradients[vector], sums[vector].begin(),
                             [](Exact a, Exact b) {
                               return Exact{a.value + b.value, a.slack + b.slack};
                             });
    }
  }
  for (const VectorWord& vector : kVectorWords) {
    char* const totals = task.totals.data[vector.place];
    if (totals == nullptr) continue;
    const DType dtype = task.spec.vectors[vector.place].value();
    Examiner examiner(sample, results, totals, dtype);
    for (std::size_t i = 0; i < sums[vector.place].size(); ++i) {
      examiner.examine(totals + i * size_of(dtype), sums[vector.place][i], nullptr, [&] {
        return fmt::format("element {} of the gradient of {} {}", i, kWords[vector.row].keyword,
                           index);
      });
    }
    merge(verdict, examiner.verdict);
  }
  return verdict;
}

}  // namespace

double allowed_error(DType dtype, const Exact& exact) {
  const double largest = std::abs(saturated(dtype, exact.value)) + exact.slack;
  return unit_in_last_place(dtype, largest) / 2 + exact.slack;
}

Verdict judge(const Sample& sample, Results results) {
  const Problem problem = sample.invocation.problem();
  Verdict verdict;
  for (std::size_t i = 0; i < problem.tasks.size(); ++i)
    merge(verdict, judge_task(sample, results, problem, i));
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].empty() || results[i] == sample.buffers[i].bytes) continue;
    merge(verdict,
          {.wrong = 1, .first_fault = fmt::format("buffer {} was written outside its tensors", i)});
  }
  return verdict;
}

}  // namespace ropejit
