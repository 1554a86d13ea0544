#include "base/fail.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {
namespace {

IndexView by_token(const Array& array, std::int64_t batch, std::int64_t tokens) {
  const bool flat = array.rank == 1 && array.size[0] == batch * tokens;
  if (!flat && (array.rank != 2 || array.size[0] != batch || array.size[1] != tokens)) {
    refuse("{} has shape {}, but needs one entry per token: [{}, {}]", array.name, array.shape(),
           batch, tokens);
  }
  return {.data = array.data,
          .dtype = array.dtype,
          .sample_stride = flat ? tokens * array.stride[0] : array.stride[0],
          .item_stride = array.stride[array.rank - 1],
          .samples = batch,
          .items = tokens};
}

IndexView read_list(const Tensor& tensor, Name name, int rank, const char* wanted,
                    Arguments& arguments) {
  const Array& array = arguments.read(tensor, name, kIndexTypes);
  if (array.rank != rank || array.size[0] > kMaxTokens || array.size[rank - 1] > kMaxTokens)
    refuse("{} has shape {}, but must be {}", name, array.shape(), wanted);
  return {.data = array.data,
          .dtype = array.dtype,
          .sample_stride = rank == 2 ? array.stride[0] : 0,
          .item_stride = array.stride[rank - 1],
          .samples = rank == 2 ? array.size[0] : 1,
          .items = array.size[rank - 1]};
}

void find_smallest_cache(Problem& problem) {
  const View* smallest = nullptr;
  for (const Task& task : problem.tasks) {
    if (!task.to_slots) continue;
    const View& cache = task.output;
    if (smallest == nullptr) {
      problem.cached.first_token = task.first_token;
    } else if (problem.operation.page_table && smallest->tokens != cache.tokens) {
      refuse("the caches have pages of {} and of {} rows, but share one page_table",
             smallest->tokens, cache.tokens);
    } else if (smallest->batch * smallest->tokens <= cache.batch * cache.tokens) {
      continue;
    }
    smallest = &cache;
    problem.cached.pages = cache.batch;
    problem.cached.page_rows = cache.tokens;
  }
}

}  // namespace

IndexView read_slots(const Tensor& tensor, Name name, Arguments& arguments) {
  const Array& array = arguments.read(tensor, name, kIndexTypes);
  if (array.rank < 1 || array.rank > 2 || array.elements > kMaxTokens ||
      std::max(array.size[0], array.size[array.rank - 1]) > kMaxTokens) {
    refuse("{} has shape {}, but must be [rows] or [batch, rows]", name, array.shape());
  }
  return by_token(array, array.rank == 2 ? array.size[0] : 1, array.size[array.rank - 1]);
}

IndexView read_by_token(const Tensor& tensor, Name name, std::int64_t batch, std::int64_t tokens,
                        Arguments& arguments) {
  return by_token(arguments.read(tensor, name, kIndexTypes), batch, tokens);
}

void resolve_pages(const Pages& given, std::int64_t tokens, Arguments& arguments,
                   Problem& problem) {
  if (!given.table.given()) {
    if (given.bounds.given() || given.sequences.given())
      refuse("page_bounds or sequence_ids is given without page_table");
    return;
  }
  PageTable& pages = problem.pages;
  if (given.bounds.given()) {
    pages.table =
        read_list(given.table, named("page_table"), 1, "[pages] with page_bounds", arguments);
    pages.bounds = read_list(given.bounds, named("page_bounds"), 1, "[sequences + 1]", arguments);
    pages.count = pages.bounds.items - 1;
    if (pages.count < 0) refuse("page_bounds is empty, but must be [sequences + 1]");
  } else {
    pages.table = read_list(given.table, named("page_table"), 2,
                            "[sequences, pages of each], or come with page_bounds", arguments);
    pages.count = pages.table.samples;
  }
  if (given.sequences.given()) {
    pages.sequences =
        read_by_token(given.sequences, named("sequence_ids"), problem.batch, tokens, arguments);
  } else if (pages.count != problem.batch) {
    refuse("page_table has {} sequences, but the batch is {}; give sequence_ids", pages.count,
           problem.batch);
  }
}

void refuse_unused_pages(const Call& call) {
  const Pages& pages = call.pages;
  if (call.cache_layout || pages.table.given() || pages.bounds.given() || pages.sequences.given())
    refuse("cache_layout or a page table is given, but no output is marked to_slots");
}

void resolve_slots(const Call& call, Arguments& arguments, Problem& problem) {
  if (!problem.operation.slots) {
    if (call.slots.given()) refuse("slots is given, but no output is marked to_slots");
    return refuse_unused_pages(call);
  }
  const Array& slots = arguments.read(call.slots, named("slots"), kIndexTypes);
  for (const Task& task : problem.tasks) {
    if (task.to_slots) problem.slots = by_token(slots, problem.batch, task.input.tokens);
  }
  find_smallest_cache(problem);
  resolve_pages(call.pages, problem.slots.items, arguments, problem);
}

}  // namespace ropejit
