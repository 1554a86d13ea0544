#include "runtime/tune/rehearsal.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"
#include "base/dtype.hpp"
#include "base/fail.hpp"

namespace ropejit {
namespace {

constexpr std::int64_t kLargestStandIn = kScratchBytes / 2;
constexpr std::int64_t kMostStandIns = 6;
/// Zeros that stand for every table row, of up to 512 fp64 matrices, and for every index.
constexpr std::int64_t kZeroBytes = 16 << 10;
constexpr std::int64_t kScratchAlignment = 256;
/// After the zeros come bytes of 1, which are a large number in either index type.
constexpr std::int64_t kConstantBytes = kZeroBytes + kScratchAlignment;

/// Makes `view` dense at `cursor`, and moves the cursor past it.
void relocate(View& view, std::int64_t head_dim, std::int64_t batch, std::int64_t tokens,
              MemoryOrder order, char*& cursor) {
  const std::int64_t head = head_dim * size_of(view.dtype);
  const std::int64_t token = head * view.heads;
  view = {.data = cursor,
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
  cursor += round_up(token * batch * tokens, kScratchAlignment);
}

/// Every token must still rotate, or the trial would time a mere copy.
void point_at_constants(Problem& problem, const char* zeros) {
  problem.table.first = problem.table.second = {.data = zeros};
  problem.table.matrix_row_stride = problem.table.matrix_column_stride = 0;
  problem.table.rows = kMaxTokens;
  Placement& placement = problem.placement;
  if (placement.indices_on_host) {
    placement.sizes.fill(kMaxTokens);
    placement.indices = {};
    placement.indices_on_host = false;
  }
  for (IndexView* index : {&placement.indices, &placement.offsets, &problem.slots}) {
    if (index->data != nullptr) *index = {.data = zeros, .dtype = index->dtype};
  }
  if (placement.kind == PositionKind::grid && placement.indices.data != nullptr) {
    placement.indices.data += kZeroBytes;
  } else if (placement.kind == PositionKind::packed) {
    placement.indices.items = 2;
    placement.indices.item_stride = kZeroBytes;
  }
  problem.pages = {};
  problem.sources = {};
  problem.unseen_indices = false;
  for (Task& task : problem.tasks) {
    task.vectors = {};
    task.totals = {};
    task.scale_tensor = nullptr;
    task.to_slots = task.from_slots = false;
  }
}

}  // namespace

Rehearsal::Rehearsal(const WorkStream& stream, const Problem& problem, MemoryOrder order) {
  std::int64_t token_bytes = 0;
  for (const Task& task : problem.tasks) {
    const auto bytes = [](const View& view) { return view.heads * size_of(view.dtype); };
    token_bytes +=
        (bytes(task.input) + bytes(task.saved) + (task.in_place ? 0 : bytes(task.output))) *
        task.head_dim();
    token_bytes += bytes(task.found) * task.spec.scale_blocks;
  }
  if (token_bytes > kLargestStandIn)
    fail(ErrorCode::unsupported, "one token outgrows the scratch memory");

  Problem model = problem;
  const std::int64_t most_tokens = kLargestStandIn / token_bytes;
  model.tokens = std::min(problem.tokens, most_tokens);
  model.batch = std::min(problem.batch, most_tokens / model.tokens);
  const std::int64_t each = token_bytes * model.batch * model.tokens;
  const std::int64_t count = std::min(kScratchBytes / each, kMostStandIns);
  const std::int64_t bytes =
      kConstantBytes + count * (each + 4 * std::int64_t{kMaxTensors} * kScratchAlignment);
  memory_ = stream.allocate(bytes);
  stream.fill(memory_.get(), 0, bytes);
  stream.fill(memory_.get() + kZeroBytes, 1, kScratchAlignment);

  point_at_constants(model, memory_.get());
  char* cursor = memory_.get() + kConstantBytes;
  for (std::int64_t i = 0; i < count; ++i) {
    for (Task& task : model.tasks) {
      const std::int64_t tokens = std::min(task.input.tokens, model.tokens);
      relocate(task.input, task.head_dim(), model.batch, tokens, order, cursor);
      if (task.saved.heads != 0)
        relocate(task.saved, task.head_dim(), model.batch, tokens, order, cursor);
      if (task.found.heads != 0)
        relocate(task.found, task.spec.scale_blocks, model.batch, tokens, order, cursor);
      task.input_scales = task.found;
      if (task.in_place) {
        task.output = task.input;
      } else {
        relocate(task.output, task.head_dim(), model.batch, tokens, order, cursor);
      }
    }
    problems_.push_back(model);
  }
}

}  // namespace ropejit
