#include "runtime/host/rows.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <vector>

#include "base/dtype.hpp"
#include "runtime/host/lanes.hpp"
#include "runtime/host/locate.hpp"
#include "runtime/host/row_norm.hpp"
#include "runtime/host/row_turn.hpp"
#include "runtime/host/team.hpp"

namespace ropejit {
namespace {

using rows::Normaliser;
using rows::Turn;

constexpr std::int64_t kMostParts = 256;

/// What a task's products and sums are rounded to.
DType step_of(const Problem& problem, const Task& task) {
  if (problem.operation.rounding == Rounding::once || !task.rotate) return DType::fp32;
  return step_type(task.input.dtype, problem.table.kind, problem.table.dtype);
}

/// A token's channels if they share a norm. Else a few heads, which then share each step's setup.
std::int64_t block_of(const Task& task) {
  const bool whole = task.normalise && task.spec.norm == NormScope::across_heads;
  return task.head_dim() * (whole ? task.input.heads : std::gcd(task.input.heads, 8));
}

/// One task, a block of channels at a time.
class Rows {
 public:
  /// `turn` is null for a task that does not rotate.
  Rows(const Problem& problem, const Task& task, Turn* turn)
      : problem_(problem),
        task_(task),
        turn_(turn),
        step_(step_of(problem, task)),
        width_(task.head_dim()),
        block_(block_of(task)),
        heads_(block_ / width_),
        values_(block_),
        saved_(task.normalise && problem.operation.backward ? block_ : 0) {
    if (task.normalise) norm_.emplace(problem, task);
  }

  void run(std::int64_t sample, std::int64_t token) {
    if (token >= task_.input.tokens) return;
    const View& output = task_.output;
    std::array<std::int64_t, 2> place{sample, token};
    if (task_.to_slots) {
      const auto slot = slot_of(problem_.slots, sample, token);
      if (slot < 0) return;
      place = {slot / output.tokens, slot % output.tokens};
    }
    if (turn_ != nullptr) turn_->find(sample, token);
    const bool rotates_first = problem_.operation.norm_after != problem_.operation.backward;
    const std::int64_t repeats = output.heads / task_.input.heads;
    for (std::int64_t first = 0; first < task_.input.heads; first += heads_) {
      load(task_.input, sample, token, first, values_);
      // One call of each, since every call is inlined with all its loops.
      for (const bool rotating : {rotates_first, !rotates_first}) {
        if (rotating) {
          rotate(values_, first, false);
        } else if (norm_) {
          normalise(*norm_, sample, token, first);
        }
      }
      for (std::int64_t h = 0; h < heads_; ++h) {
        for (std::int64_t copy = 0; copy < repeats; ++copy) {
          store(&values_[h * width_], task_.input.head(sample, token, first + h),
                output.head(place[0], place[1], (first + h) * repeats + copy));
        }
      }
    }
  }

  void store_totals() const {
    if (norm_) norm_->store_totals();
  }

 private:
  void load(const View& view, std::int64_t sample, std::int64_t token, std::int64_t first,
            std::vector<float>& target) const {
    for (std::int64_t start = 0; start < block_; start += width_) {
      lanes::widen(view.head(sample, token, first++), view.dtype, view.channel_stride, width_,
                   &target[start]);
    }
  }

  [[nodiscard]] bool rotates() const { return turn_ != nullptr && turn_->changes(); }

  void rotate(std::vector<float>& block, std::int64_t first, bool back) {
    if (!rotates()) return;
    const std::int64_t offset = task_.spec.channels.rotary_offset;
    turn_->apply({&block[offset], first, heads_, width_}, step_, back);
  }

  void normalise(Normaliser& norm, std::int64_t sample, std::int64_t token, std::int64_t first) {
    const std::int64_t start = first * width_;
    const std::int64_t group = task_.reduced_length();
    if (!problem_.operation.backward) {
      for (std::int64_t at = 0; at < block_; at += group) norm.normalise(&values_[at], start + at);
      return;
    }
    load(task_.saved, sample, token, first, saved_);
    if (problem_.operation.norm_after) rotate(saved_, first, true);
    for (std::int64_t at = 0; at < block_; at += group)
      norm.backpropagate(&values_[at], &saved_[at], start + at);
  }

  /// What no stage changes keeps its bits, even a NaN's.
  void store(const float* values, const char* source, char* target) const {
    const DType dtype = task_.output.dtype;
    if (norm_ || dtype != task_.input.dtype) {
      lanes::narrow(values, width_, target, dtype);
      return;
    }
    const std::int64_t size = size_of(dtype);
    const std::int64_t begin = task_.spec.channels.rotary_offset;
    const std::int64_t end = rotates() ? begin + task_.spec.channels.rotary_dim : begin;
    lanes::narrow(values + begin, end - begin, target + begin * size, dtype);
    if (source == target || end - begin == width_) return;
    std::copy(source, source + begin * size, target);
    std::copy(source + end * size, source + width_ * size, target + end * size);
  }

  const Problem& problem_;
  const Task& task_;
  Turn* turn_;
  DType step_;
  std::int64_t width_, block_, heads_;
  std::vector<float> values_, saved_;
  std::optional<Normaliser> norm_;
};

bool suits(const Problem& problem, const Task& task) {
  const auto dense = [](const View& view) { return view.channel_stride == size_of(view.dtype); };
  auto others = task.spec.vectors;
  others[kernel::kWeight] = others[kernel::kBias] = std::nullopt;
  return dense(task.input) && dense(task.output) && !kScaledTypes.has(task.output.dtype) &&
         !problem.operation.page_table && !problem.operation.shift && !task.write_back &&
         task.spec.hadamard == Hadamard::none && task.output.heads >= task.input.heads &&
         task.input.heads > 0 && others == decltype(others){} &&
         task.input.batch == problem.batch && step_of(problem, task) != DType::fp64;
}

/// `turns` must have room for one more, so that earlier ones stay where they are.
Turn* shared_turn(const Problem& problem, const Task& task, std::vector<Turn>& turns) {
  if (!task.rotate) return nullptr;
  for (Turn& turn : turns) {
    if (turn.serves(task)) return &turn;
  }
  return &turns.emplace_back(problem, task);
}

std::int64_t longest_of(const Problem& problem) {
  std::int64_t longest = 0;
  for (const Task& task : problem.tasks) longest = std::max(longest, task.input.tokens);
  return longest;
}

/// Runs one of `parts` equal parts of all samples' tokens.
void run_part(const Problem& problem, std::int64_t part, std::int64_t parts) {
  std::vector<Turn> turns;
  std::vector<Rows> tasks;
  turns.reserve(problem.tasks.size());
  tasks.reserve(problem.tasks.size());
  for (const Task& task : problem.tasks)
    tasks.emplace_back(problem, task, shared_turn(problem, task, turns));
  const std::int64_t longest = longest_of(problem);
  const std::int64_t count = problem.batch * longest;
  for (std::int64_t row = count * part / parts; row < count * (part + 1) / parts; ++row) {
    for (Rows& rows : tasks) rows.run(row / longest, row % longest);
  }
  for (const Rows& rows : tasks) rows.store_totals();
}

#ifdef __x86_64__
/// Without fused multiply-adds, so that every CPU gives the same bits.
[[gnu::target("avx2,f16c"), gnu::flatten]] void run_part_with_avx2(const Problem& problem,
                                                                   std::int64_t part,
                                                                   std::int64_t parts) {
  run_part(problem, part, parts);
}
#endif

std::int64_t count_parts(const Problem& problem, std::int64_t grain) {
  std::int64_t elements = 0;
  for (const Task& task : problem.tasks) {
    // The gradients of a norm's vectors are summed in one order, whatever the threads.
    if (std::ranges::any_of(task.totals.data, [](char* sum) { return sum != nullptr; })) return 1;
    elements += problem.batch * task.input.tokens * task.input.heads * task.head_dim();
  }
  return std::clamp<std::int64_t>(elements / grain, 1, kMostParts);
}

}  // namespace

bool run_rows(const Problem& problem, std::int64_t grain) {
  const auto suited = [&](const Task& task) { return suits(problem, task); };
  if (!std::all_of(problem.tasks.begin(), problem.tasks.end(), suited)) return false;
  auto* run = run_part;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) run = run_part_with_avx2;
#endif
  const std::int64_t parts = count_parts(problem, grain);
  run_in_team(parts, [&](std::int64_t part) { run(problem, part, parts); });
  return true;
}

}  // namespace ropejit
