#pragma once

// An example of what generator/constants.cpp writes in the place of this file. With it, each header
// of this folder compiles alone.

#define ROPE_POSITIONS "positions/linear.cuh"
#define ROPE_AXES "positions/sections.cuh"
#define ROPE_COEFFICIENTS "coefficients/cos_sin.cuh"
#define ROPE_TEAM "schedules/head_team.cuh"

struct Bf16;
struct Fp32;
template <int kIndex> struct Tensor;
template <> struct Tensor<0> {
  using Input = Bf16;
  using Output = Bf16;
  using Weight = Bf16;
  static constexpr int kHeadDim = 128, kRotaryDim = 128, kRotaryOffset = 0;
  static constexpr int kLanes = 8, kRotaryLanes = 8, kLaneThreads = 8, kNextUnlike = 6;
  static constexpr bool kAllRotate = true, kCopiesChannels = false, kOnlyRotates = false;
  static constexpr bool kNormalised = true, kVectorsByHead = false, kHasBias = false;
  static constexpr bool kKeepsType = true, kScaled = false, kFindsScales = false;
  static constexpr bool kHadamardBefore = false, kHadamardAfter = true, kShufflesResults = true;
};

using TableType = Fp32;
using Coefficient = float;
constexpr bool kByAxis = false, kReorders = false, kReadsAdjacent = false, kFolded = false;
constexpr bool kRotates = true, kFractional = false, kStepwise = false, kBackward = false;
constexpr bool kLayerNorm = false, kL2Norm = false, kNormAfter = false, kWholeTokens = false;
constexpr bool kInterleaved = false, kConjugate = false, kPureRotation = true;
constexpr bool kIds = false, kStridedTable = false, kTablePerHead = false;
constexpr bool kTablePerChannel = false, kPartnersAdjacent = false;
constexpr bool kGrouped = false, kIndexedRows = false, kRepeatHeads = false, kSumHeads = false;
constexpr bool kPageTable = false, kOutputStages = false, kManyTensors = false;
constexpr bool kShift = false, kTwoPasses = false, kWritesBack = false;
constexpr bool kOneAxis = true, kPacked = false, kGrid = false;
constexpr bool kHasRows = true, kChecksIndices = true;
constexpr int kAxes = 1, kTablePairs = 64;
__device__ constexpr int split(int /*axis*/) { return kTablePairs; }
__device__ constexpr int section_pairs(int /*axis*/) { return 0; }

constexpr int kWidth = 8, kParts = 2, kRun = 8, kHeads = 2, kMaxBlockSize = 512;
constexpr int kMinBlocks = 0, kSums = 2, kParkedValues = 0;
constexpr bool kMixedTensors = false, kNarrowAccesses = true, kNarrowOutputs = true;
constexpr bool kLaneTeam = false, kHeadTeam = true, kTokenTeam = false;
constexpr bool kSmall = false, kOneSection = false;
constexpr bool kKeepTable = true, kStreamLoads = false, kStreamStores = false;
