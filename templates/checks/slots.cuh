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
                       i64 sequence, i64& row) {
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
  if (page < slots.cache_pages) {
    row = page < 0 ? -1 : (page - nth) * slots.page_rows + slot;
    return {};
  }
  return {"page_table",
          "entry # of sequence # is page #, but the cache has # pages",
          {nth, sequence, page, slots.cache_pages}};
}

// What a slot stands for.
struct Place {
  bool padding = false;  // The slot or its sequence is negative, so other indices may be anything.
  i64 row = -1;          // Of the cache. It is negative where the slot has none.
};

DEVICE Miss check_slot(const Params& p, const Slots& slots, u32 sample, u32 token, Place& place) {
  const i64 slot = load_index(slots.index, sample, token);
  if constexpr (kPageTable) {
    const i64 sequence = p.sequence_ids.data ? load_index(p.sequence_ids, sample, token) : sample;
    place.padding = slot < 0 || sequence < 0;
    return place.padding ? Miss{} : check_page(p, slots, sample, token, slot, sequence, place.row);
  } else {
    const i64 rows = i64{slots.cache_pages} * slots.page_rows;
    place = {slot < 0, slot};
    if (slot < rows) return {};
    return {slots.name,
            "token # of sample # has slot #, but the cache has # rows",
            {token, sample, slot, rows}};
  }
}
