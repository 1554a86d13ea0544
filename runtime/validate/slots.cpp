#include "base/fail.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {
namespace {

/// Reads indices with an entry for each token that goes to a cache.
IndexView read_by_token(const Tensor& tensor, Name name, Arguments& arguments,
                        const Problem& problem) {
  const Array& array = arguments.read(tensor, name, kIndexTypes);
  IndexView view;
  for (const Task& task : problem.tasks) {
    if (!task.to_slots) continue;
    const std::int64_t tokens = task.input.tokens;
    const bool flat = array.rank == 1 && array.size[0] == problem.batch * tokens;
    if (!flat && (array.rank != 2 || array.size[0] != problem.batch || array.size[1] != tokens)) {
      refuse("{} has shape {}, but needs one entry per token: [{}, {}]", name, array.shape(),
             problem.batch, tokens);
    }
    view = {.data = array.data,
            .dtype = array.dtype,
            .sample_stride = flat ? tokens * array.stride[0] : array.stride[0],
            .item_stride = array.stride[array.rank - 1],
            .samples = problem.batch,
            .items = tokens};
  }
  return view;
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

void resolve_pages(const Pages& given, Arguments& arguments, Problem& problem) {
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
    pages.sequences = read_by_token(given.sequences, named("sequence_ids"), arguments, problem);
  } else if (pages.count != problem.batch) {
    refuse("page_table has {} sequences, but the batch is {}; give sequence_ids", pages.count,
           problem.batch);
  }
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
  problem.slots = read_by_token(call.slots, named("slots"), arguments, problem);
  find_smallest_cache(problem);
  if (call.pages.table.given()) {
    resolve_pages(call.pages, arguments, problem);
  } else if (call.pages.bounds.given() || call.pages.sequences.given()) {
    refuse("page_bounds or sequence_ids is given without page_table");
  }
}

}  // namespace ropejit
