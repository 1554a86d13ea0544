#include "runtime/tune/rehearsal.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/dtype.hpp"
#include "base/fail.hpp"
#include "runtime/workspace.hpp"

namespace ropejit {
namespace {

constexpr std::int64_t kMostStandIns = 6;
constexpr std::int64_t kAlignment = 256;
/// A row of a table has at most 512 matrices in fp64.
constexpr std::int64_t kLongestRow = 16 << 10;
constexpr std::int64_t kIndexBytes = sizeof(std::int64_t);

/// Hands out scratch memory piece by piece.
class Cursor {
 public:
  explicit Cursor(char* start) : next_(start) {}

  char* take(std::int64_t bytes) {
    return std::exchange(next_, next_ + round_up(bytes, kAlignment));
  }

 private:
  char* next_;
};

/// Makes `view` dense, in new memory.
void relocate(View& view, std::int64_t head_dim, std::int64_t batch, std::int64_t tokens,
              MemoryOrder order, Cursor& cursor) {
  if (view.heads == 0) return;
  const std::int64_t head = head_dim * size_of(view.dtype);
  const std::int64_t token = head * view.heads;
  view = {.data = cursor.take(token * batch * tokens),
          .dtype = view.dtype,
          .batch = batch,
          .tokens = tokens,
          .heads = view.heads,
          .batch_stride = order == MemoryOrder::sbhd ? token : token * tokens,
          .token_stride = order == MemoryOrder::bhsd   ? head
                          : order == MemoryOrder::sbhd ? token * batch
                                                       : token,
          .head_stride = order == MemoryOrder::bhsd ? head * tokens : head,
          .channel_stride = size_of(view.dtype)};
}

void relocate_tensors(Problem& problem, MemoryOrder order, Cursor& cursor) {
  for (Task& task : problem.tasks) {
    const std::int64_t tokens = std::min(task.input.tokens, problem.tokens);
    relocate(task.input, task.head_dim(), problem.batch, tokens, order, cursor);
    relocate(task.saved, task.head_dim(), problem.batch, tokens, order, cursor);
    relocate(task.found, task.spec.scale_blocks, problem.batch, tokens, order, cursor);
    if (task.input_scales.heads != 0) task.input_scales = task.found;
    if (task.in_place) {
      task.output = task.input;
    } else {
      relocate(task.output, task.head_dim(), problem.batch, tokens, order, cursor);
    }
  }
}

std::int64_t tensor_bytes_per_token(const Problem& problem) {
  const auto bytes = [](const View& view) { return view.heads * size_of(view.dtype); };
  std::int64_t total = 0;
  for (const Task& task : problem.tasks) {
    total += (bytes(task.input) + bytes(task.saved) + (task.in_place ? 0 : bytes(task.output))) *
             task.head_dim();
    total += bytes(task.found) * task.spec.scale_blocks;
  }
  return total;
}

/// Of one plane's row. It is 0 where a few rows serve all tokens, and so stay in the L2 cache.
std::int64_t row_bytes(const Problem& problem) {
  const Table& table = problem.table;
  if (!has_rows(table.kind) || problem.placement.kind == PositionKind::grid) return 0;
  const int entries = table.kind == TableKind::matrices ? 4 : table.per_channel ? 2 : 1;
  return round_up(table.pairs * entries * size_of(table.dtype), 16);
}

/// Enough for any of the problem's weights, their gradients or a row of its table.
std::int64_t vector_bytes(const Problem& problem) {
  std::int64_t most = kLongestRow;
  for (const Task& task : problem.tasks)
    most = std::max(most, task.vector_length(problem.operation) * size_of(DType::fp64));
  return most;
}

/// What stands in for the memory that all trials share.
struct Shared {
  char* zeros;     ///< Every weight and offset.
  char* ones;      ///< Bytes of 1, which are a large number in either index type.
  char* counting;  ///< 0, 1, 2 and so on, as int64.
  char *totals, *workspace, *table;
};

/// Gives token t the position t and a table row of its own. If a token did not rotate, the trial
/// would time a mere copy.
void replace_positions(Problem& problem, const Shared& shared) {
  Table& table = problem.table;
  const std::int64_t row = row_bytes(problem);
  const bool two_planes = table.second.data != nullptr;
  table.first = {.data = shared.table, .row_stride = two_planes ? 2 * row : row};
  table.second = {.data = shared.table + row, .row_stride = table.first.row_stride};
  table.matrix_row_stride = table.matrix_column_stride = 0;
  table.rows = row == 0 ? kMaxTokens : problem.tokens;

  Placement& placement = problem.placement;
  placement.origin = {};
  placement.shard = {};
  placement.range = {0, kMaxTokens};
  if (placement.offsets.data != nullptr) placement.offsets = {.data = shared.zeros};
  IndexView& indices = placement.indices;
  if (std::exchange(placement.indices_on_host, false)) {
    placement.sizes.fill(kMaxTokens);
    indices = {};
  } else if (placement.kind == PositionKind::ids) {
    indices = {.data = shared.counting, .dtype = indices.dtype, .item_stride = kIndexBytes};
  } else if (placement.kind == PositionKind::packed) {
    indices = {.data = shared.zeros, .item_stride = shared.ones - shared.zeros, .items = 2};
  } else if (indices.data != nullptr) {
    indices = {.data = shared.ones, .dtype = indices.dtype};
  }
  problem.unseen_indices = false;
}

/// Token t of the batch goes to slot t, unless the slots count through a page table.
void replace_weights_and_slots(Problem& problem, const Shared& shared) {
  if (problem.slots.data != nullptr) {
    problem.slots = {.data = shared.counting,
                     .sample_stride = problem.tokens * kIndexBytes,
                     .item_stride = kIndexBytes};
  }
  problem.pages = {};
  problem.sources = {};
  problem.workspace = shared.workspace;
  for (Task& task : problem.tasks) {
    for (const char*& vector : task.vectors) vector = vector == nullptr ? nullptr : shared.zeros;
    for (char*& totals : task.totals.data) totals = totals == nullptr ? nullptr : shared.totals;
    task.first_token = 0;
    task.scale_tensor = nullptr;
    task.to_slots = task.to_slots && !problem.operation.page_table;
    task.from_slots = false;
  }
}

}  // namespace

Rehearsal::Rehearsal(const WorkStream& stream, const Problem& problem, MemoryOrder order) {
  const std::int64_t vector = vector_bytes(problem);
  const std::int64_t workspace =
      problem.workspace == nullptr ? 0 : workspace_floats(problem) * size_of(DType::fp32);
  // Each piece may end in a gap, up to the next aligned address.
  const std::int64_t gaps = (6 + 4 * kMostStandIns * std::int64_t{kMaxTensors}) * kAlignment;
  const std::int64_t fixed = 2 * vector + kAlignment + workspace + kLongestRow + gaps;
  const std::int64_t rows = (problem.table.second.data == nullptr ? 1 : 2) * row_bytes(problem);
  const std::int64_t tensors = tensor_bytes_per_token(problem);
  const std::int64_t most_tokens = (kScratchBytes - fixed) / (tensors + rows + kIndexBytes);
  if (most_tokens < 1) fail(ErrorCode::unsupported, "one token outgrows the scratch memory");

  Problem model = problem;
  model.tokens = std::min(problem.tokens, most_tokens);
  model.batch = std::min(problem.batch, most_tokens / model.tokens);
  std::vector<std::int64_t> counting(model.batch * model.tokens);
  std::iota(counting.begin(), counting.end(), 0);
  const std::int64_t indices = std::ssize(counting) * kIndexBytes;
  const std::int64_t once = fixed + indices + rows * model.tokens;
  const std::int64_t each = tensors * std::ssize(counting);
  const std::int64_t count = std::min((kScratchBytes - once) / each, kMostStandIns);

  memory_ = stream.allocate(once + count * each);
  Cursor cursor(memory_.get());
  const Shared shared{cursor.take(vector),    cursor.take(kAlignment),
                      cursor.take(indices),   cursor.take(vector),
                      cursor.take(workspace), cursor.take(rows * model.tokens + kLongestRow)};
  stream.fill(memory_.get(), 0, once + count * each);
  stream.fill(shared.ones, 1, kAlignment);
  stream.copy(shared.counting, counting.data(), indices);
  stream.wait();

  replace_positions(model, shared);
  replace_weights_and_slots(model, shared);
  for (std::int64_t i = 0; i < count; ++i) {
    relocate_tensors(model, order, cursor);
    problems_.push_back(model);
  }
}

}  // namespace ropejit
