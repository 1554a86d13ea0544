struct BackwardTensorParams {
  ViewParams saved;  // The forward's input.
  Divisor groups;
  u32 jobs;    // Blocks' worth of work, shared among `blocks` blocks.
  u32 blocks;  // Each sums the weight's gradient into one row of `partials`.
  u32 length, pitch;
  float* partials;  // Null where no weight gradient is wanted.
  char* weight_gradient;
};

struct BackwardParams {
  u32 first_block[kTensorPlaces];
  u32 first_summing_block[kTensorPlaces];
  u32 continues;  // `partials` already holds the sums of an earlier launch.
  BackwardTensorParams tensors[kTensorPlaces];
};

// Across heads a block is as many whole tokens as fit in this, and at least one.
constexpr int kBackwardBlockSize = 256;

// Floats of shared memory before a block's sums of the weight's gradient.
constexpr u32 kWarpSumFloats = 64;

// The shape of a block of rope_weight_gradient.
constexpr u32 kSummingColumns = 16;
constexpr u32 kSummingRows = 32;
