#pragma once

// ---- Launch parameters. The host compiles this same text. Strides are in bytes.

using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

constexpr int kTensorPlaces = 6, kUsualPlaces = 4, kAxisPlaces = 4, kInlineSamples = 8;
[[maybe_unused]] constexpr u32 kStartPieceBytes = 16384;
enum Vector { kWeight, kBias, kVectors };  // What a tensor may bring, by channel.

// Divides n < 2^31: shift = ceil(log2(value)), multiplier = 2^32 * (2^shift - value) / value + 1.
struct Divisor {
  u32 value, multiplier, shift;
};

struct ViewParams {
  char* data;
  i64 batch, token, head, channel, group;
  Divisor members;  // In grouped views, head h is member h % members of group h / members.
};

struct TensorParams {
  u32 heads, fan;      // The fewer of input and output heads; the other side has `fan` for each.
  u32 groups, rounds;  // A thread takes heads g, g + groups, ..., in rounds if it must.
  u32 rotate, normalise, token_offset;
  float inverse_length;  // Of the elements that enter one sum.
  ViewParams input, output;
  const float* scale_address;  // An 8-bit output is divided by scale * *scale_address.
  float scale;
  u32 indexed, capacity;  // If indexed, Params::rows picks the output row, in pages of `page`.
  Divisor page;
  const char* vectors[kVectors];  // Null for one that is not given.
};

struct IndexParams {
  const char* data;  // Null where there is none.
  i64 axis, sample, item;
  u32 wide, real;  // Eight bytes rather than four; floating point rather than integer.
};

struct PlaneParams {
  const char* data;
  i64 batch, row, head, column;
};

struct TableParams {
  PlaneParams first, second;
  i64 down, right;  // Between the entries of a matrix.
  u32 rows;
  float scale;
};

struct PositionParams {
  u32 length, context_size, context_rank, begin, end, sequences;
  u32 grid_per_sample;  // 0 where all samples use Params::grids[0].
  i64 origin[kAxisPlaces];
  IndexParams offsets, indices;
};

// The blocks that work on one tensor, or on several that have the same tokens and channels. A slot
// is `lanes` threads. Slots count through 2^tile_shift tokens, then groups, then the other tokens.
struct Section {
  Divisor lanes, groups, inner;           // `inner` is the size of the faster of batch and tokens.
  u32 batch_is_inner, tile_shift, slots;  // `slots` of a block, where threads work in teams.
  u32 first_token, tokens, first_group[kTensorPlaces];  // Tokens count through all samples.
  // How far ahead threads prefetch. Past `length`, a sequence continues `wrap` samples further on.
  u32 tokens_ahead, samples_ahead, length, wrap, end_sample;
};

// The limits that indices are checked against. Tokens are counted as in `PositionParams`.
struct CheckParams {
  u32 tokens, token_offset, first_slot, slots, cache_pages, page_rows;
  i64 most_tokens;  // Of a grid, or of all packed sequences.
};

struct Params {
  const char* start;  // Of the first input. Each of the first blocks prefetches a piece of it.
  u32 start_pieces, first_block[kTensorPlaces], first_sample;
  u32 check_blocks, early_trigger;  // So many blocks only check. Both may be 0.
  float epsilon, weight_offset;
  TableParams table;
  PositionParams positions;
  IndexParams rows;
  Section sections[kTensorPlaces];
  TensorParams tensors[kTensorPlaces];
  Divisor grids[kInlineSamples][kAxisPlaces];  // An empty grid has a first size of 0.
  double shift[kAxisPlaces], step[kAxisPlaces];
  IndexParams pages, page_bounds, sequence_ids;
  u32 sequences, page_entries, pass, spare_bits, writes_back[kTensorPlaces];
  float scale_floor;  // A dynamic scale is at least this, and rounded up to clear `spare_bits`.
  i64 scale_step[kTensorPlaces];    // Floats from one head's given scale to the next.
  ViewParams found[kTensorPlaces];  // Dynamic scales. Over a sequence, `members` heads share one.
  CheckParams check;
};

// What a shift takes in the place of Params.
struct ShiftParams : Params {
  IndexParams sources;           // The slots to read. A row whose slot is negative is skipped.
  u32 gathers, source_capacity;  // Unless it gathers, the input holds the rows in their order.
  u32 source_pages, in_place;
  u32* writers;  // Scratch memory of the checks, with an entry for each row of the output.
  Divisor source_page;
  ViewParams scales[kTensorPlaces];  // The input's dynamic scales.
};

struct WalkTensorParams {
  ViewParams saved;  // The forward's input.
  u32 jobs;          // Blocks' worth of work, shared among `blocks` blocks.
  u32 blocks;        // Each leaves its totals in one row of `partials`.
  u32 copies;  // Of the totals in shared memory, one for each team. With 0 they are in that row.
  u32 length, pitch;  // Of one vector's totals, and of a row with all of them.
  float* partials;    // Null where no totals are wanted.
  char* totals[kVectors];
};

// The second parameter of a schedule that walks. Each tensor has a section of its own.
struct WalkParams {
  u32 first_summing_block[kTensorPlaces];
  u32 continues;  // `partials` already holds the totals of an earlier launch.
  u32 early_trigger;
  WalkTensorParams tensors[kTensorPlaces];
};

// The slots of a token's team have this many threads, however wide a head is.
constexpr u32 kTokenSlotThreads = 8;

// The floats of shared memory that such teams use. A walking block's totals follow them.
constexpr u32 kScratchFloats = 384;

// The shape of a block that adds up the rows of `partials`. A thread has four columns.
constexpr u32 kSummingColumns = 32;
constexpr u32 kSummingRows = 64;

// Params::pass, in the launches that find scales over whole sequences. The one between measures.
constexpr u32 kClear = 0, kWrite = 2;
