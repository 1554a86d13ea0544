#pragma once

#include "positions/indices.cuh"
#include "schedules/work.cuh"

DEVICE void load_words(const IndexParams& index, const Work& work, u32* words) {
  const char* at = index.data + work.sample * index.sample + work.token * index.item;
  words[0] = reinterpret_cast<const u32*>(at)[0];
  if (index.wide) words[1] = reinterpret_cast<const u32*>(at)[1];
}

// Nothing looks at these words before `move_to_slot`, so the wait for them overlaps the wait for
// the position.
DEVICE void load_slot(const Params& p, Work& work) {
  load_words(p.rows, work, work.slot);
  if (kPageTable && !kShift && p.sequence_ids.data) load_words(p.sequence_ids, work, work.sequence);
}

DEVICE i64 index_in(const u32* words, const IndexParams& index) {
  u32 low = words[0], high = words[1];
  asm volatile("" : "+r"(low), "+r"(high));  // Or this would move up to the loads, and wait there.
  return index.wide ? static_cast<i64>(u64{high} << 32 | low) : static_cast<int>(low);
}

// From a slot of the token's sequence to a row of the cache, or -1. No index is used unchecked.
template <class T>
DEVICE i64 row_in_pages(const Job<T>& job, i64 slot, const Divisor& page_rows,
                        const u32& capacity) {
  const Params& p = job.p;
  // A shift also comes here for its sources, and for later tokens.
  const i64 sequence = !p.sequence_ids.data ? job.sample
                       : kShift             ? load_index(p.sequence_ids, job.sample, job.token)
                                            : index_in(job.sequence, p.sequence_ids);
  if (static_cast<u64>(sequence) >= p.sequences || static_cast<u64>(slot) >> 31 != 0) return -1;
  const auto own = static_cast<u32>(sequence);
  i64 first = 0, end = p.page_entries;
  if (p.page_bounds.data) {
    first = load_index(p.page_bounds, 0, own);
    end = min(end, load_index(p.page_bounds, 0, own + 1));
  }
  const i64 nth = divide(static_cast<u32>(slot), page_rows);
  if (first < 0 || first >= end || nth >= end - first) return -1;
  const i64 page = load_index(p.pages, own, static_cast<u32>(first + nth));
  if (static_cast<u64>(page) >= capacity) return -1;
  return (page - nth) * page_rows.value + slot;
}

// Turns a job's sample and token into the page and row of a slot. Without one, it has no heads.
template <class T>
DEVICE void move_to_row(Job<T>& job, i64 row, const Divisor& page_rows, const u32& capacity) {
  if constexpr (kPageTable) {
    row = row_in_pages(job, row, page_rows, capacity);
  }
  if (static_cast<u64>(row) >= capacity) job.heads = 0;
  const u32 inside = job.heads != 0 ? static_cast<u32>(row) : 0;
  job.sample = divide(inside, page_rows);
  job.token = inside - job.sample * page_rows.value;
}

// The same for the slot that the job's output goes to, if it is a cache.
template <class T> DEVICE void move_to_slot(Job<T>& job) {
  if (!job.tensor.indexed || job.heads == 0) return;
  move_to_row(job, index_in(job.slot, job.p.rows), job.tensor.page, job.tensor.capacity);
}
