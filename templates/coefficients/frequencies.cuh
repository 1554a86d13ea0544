#pragma once

#include "coefficients/columns.cuh"
#include "coefficients/turns.cuh"
#include "positions/sequence.cuh"

// With no table, every coordinate is a row: its turns at a frequency of 1.
using Row = Wide;

DEVICE bool has_rows(const TableParams& /*table*/, const Position& /*at*/) { return true; }

DEVICE void prefetch_row(const TableParams& /*table*/, u32 /*sample*/, Row /*row*/, u32 /*ahead*/,
                         u32 /*line*/) {}

DEVICE Row row_of(const IndexParams& ids, i64 coordinate) {
  if constexpr (kIds) {
    if (ids.real) {
      return in_turns(ids.wide ? decode_real<11>(coordinate)
                               : decode_real<8>(static_cast<u64>(coordinate) << 32));
    }
  }
  return in_turns(kFractional ? decode_real<11>(coordinate) : widen(coordinate));
}

DEVICE void find_matrices(const TableParams& table, u32 /*sample*/, u32 /*head*/, Row row, int pair,
                          Matrix* out) {
  decltype(TableType::get(nullptr, 0)) frequency[kRun];
  load_columns<kRun>(table.first.data, table.first.column, pair, frequency);
  UNROLL(i, kRun) {
    float sine, cosine;
    sine_and_cosine(times(row, widen(frequency[i])), &sine, &cosine);
    if constexpr (!kShift) {
      sine *= table.scale;
      cosine *= table.scale;
    }
    out[i] = {cosine, -sine, sine, cosine};
  }
}
