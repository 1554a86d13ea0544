DEVICE void find_matrices(const TableParams& table, u32 sample, u32 head, Row row, int pair,
                          Matrix* out) {
  decltype(load<TableType, 1>(nullptr)[0]) first[kRun], second[kRun];
  load_partners(table.first, sample, head, row, pair, first, second);
  bool partners_differ = false;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    float sine, cosine;
    sincospif(static_cast<float>(half_turns(first[i])), &sine, &cosine);
    out[i] = {cosine, -sine, sine, cosine};
    partners_differ = partners_differ || (kTablePerChannel && first[i] != second[i]);
  }
  if (!partners_differ) return;  // As in nearly every model.
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    sincospif(static_cast<float>(half_turns(second[i])), &out[i].c, &out[i].d);
  }
}
