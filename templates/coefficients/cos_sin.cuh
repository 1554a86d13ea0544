DEVICE void find_matrices(const TableParams& table, u32 sample, u32 head, Row row, int pair,
                          Matrix* out) {
  float cos0[kRun], cos1[kRun], sin0[kRun], sin1[kRun];
  load_partners(table.first, sample, head, row, pair, cos0, cos1);
  load_partners(table.second, sample, head, row, pair, sin0, sin1);
#pragma unroll
  for (int i = 0; i < kRun; ++i) out[i] = {cos0[i], -sin0[i], sin1[i], cos1[i]};
}
