#pragma once

#include "stages/load.cuh"
#include "stages/slots.cuh"

// ---- The rows that a shift reads

template <class T> DEVICE i64 load_source_slot(const Job<T>& job) {
  const IndexParams& slots = shift_params(job.p).sources;
  return slots.data && job.heads != 0 ? load_index(slots, job.sample, job.token) : 0;
}

// The same job with the sample and token that its input has, and with no heads if it is skipped.
template <class T> DEVICE Job<T> at_source(Job<T> job, i64 slot) {
  const ShiftParams& p = shift_params(job.p);
  const u32 sample = job.sample, token = job.token;
  if (p.sources.data && job.heads != 0) move_to_row(job, slot, p.source_page, p.source_capacity);
  job.sample = p.gathers ? job.sample : sample;
  job.token = p.gathers ? job.token : token;
  return job;
}

template <class T> struct SourceRow {
  Job<T> job;     // With no heads if the row is skipped.
  Job<T> source;  // The same, where the row is read.
  Tile<typename T::Input> tile;
};

template <class T> DEVICE void prefetch_source(const Job<T>& job) {
  prefetch_heads<typename T::Input>(job, job.tensor.input);
  if constexpr (T::kFindsScales) {
    const ViewParams& view = shift_params(job.p).scales[place_of(job)];
    const char* const row = view.data + job.sample * view.batch + job.token * view.token;
    if (has_head(job, job.lane)) prefetch_line(row + head_of(job, job.lane) * view.head);
  }
}

// To prefetch a later row takes its slot too. Both slots are in flight together.
template <class T> DEVICE SourceRow<T> load_row(Job<T> job) {
  Job<T> later = job;
  if (!move_ahead(later)) later.heads = 0;
  const i64 slot = load_source_slot(job), later_slot = load_source_slot(later);
  const Job<T> source = at_source(job, slot);
  const auto tile = load_tile<typename T::Input>(source, job.tensor.input);
  prefetch_source(at_source(later, later_slot));
  job.heads = source.heads;
  return {job, source, tile};
}
