struct NormTensorParams {
  const char* weight;  // Null for a weight of 1.
  float inverse_length;
  u32 rounds;  // Across heads: turns that a block needs to visit all heads.
};

struct NormParams {
  float epsilon, weight_offset;
  NormTensorParams tensors[kTensorPlaces];
};
