#pragma once

#include "checks/stop.cuh"
#include "positions/indices.cuh"
#include "schedules/work.cuh"

// An argument that chooses rows of a cache.
struct Slots {
  const char* name;
  const IndexParams& index;
  const u32 &cache_pages, &page_rows;
};

DEVICE Miss check_page(const Params& p, const Slots& slots, u32 sample, u32 token, i64 slot,
                       i64 sequence) {
  if (sequence >= p.sequences) {
    return {"sequence_ids",
            "token # of sample # is in sequence #, but the page table has # sequences",
            {token, sample, sequence, p.sequences}};
  }
  const auto own = static_cast<u32>(sequence);
  const i64 first = p.page_bounds.data ? load_index(p.page_bounds, 0, own) : 0;
  const i64 end = p.page_bounds.data ? load_index(p.page_bounds, 0, own + 1) : p.page_entries;
  if (first < 0 || end < first || end > p.page_entries) {
    return {"page_bounds",
            "sequence # has the entries # to #, but the page table has # entries",
            {sequence, first, end, p.page_entries}};
  }
  const i64 rows = min((end - first) * slots.page_rows, i64{1} << 31);
  if (slot >= rows) {
    return {slots.name,
            "token # of sample # has slot #, but the pages of its sequence have # rows",
            {token, sample, slot, rows}};
  }
  const u32 nth = static_cast<u32>(slot) / slots.page_rows;
  const i64 page = load_index(p.pages, own, static_cast<u32>(first) + nth);
  if (page < slots.cache_pages) return {};
  return {"page_table",
          "entry # of sequence # is page #, but the cache has # pages",
          {nth, sequence, page, slots.cache_pages}};
}

// A negative slot or sequence marks its token as `padding`, whose other indices may be anything.
DEVICE Miss check_slot(const Params& p, const Slots& slots, u32 sample, u32 token, bool& padding) {
  const i64 slot = load_index(slots.index, sample, token);
  if constexpr (kPageTable) {
    const i64 sequence = p.sequence_ids.data ? load_index(p.sequence_ids, sample, token) : sample;
    padding = slot < 0 || sequence < 0;
    return padding ? Miss{} : check_page(p, slots, sample, token, slot, sequence);
  } else {
    const i64 rows = i64{slots.cache_pages} * slots.page_rows;
    padding = slot < 0;
    if (slot < rows) return {};
    return {slots.name,
            "token # of sample # has slot #, but the cache has # rows",
            {token, sample, slot, rows}};
  }
}

// The slot that a shift reads, and unless that is skipped, the one that it writes.
DEVICE Miss check_moved_row(const ShiftParams& p, u32 sample, u32 token) {
  bool skipped = false;
  if (p.sources.data) {
    const u32 pages = divide(p.source_capacity, p.source_page);
    const Miss miss =
        check_slot(p, {"slots", p.sources, pages, p.source_page.value}, sample, token, skipped);
    if (miss.text) return miss;
  }
  if (skipped || !p.rows.data) return {};
  return check_slot(p, {"out_slots", p.rows, p.check.cache_pages, p.check.page_rows}, sample, token,
                    skipped);
}
