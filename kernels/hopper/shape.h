// How the parameters divide a block's work. tuner/families/hopper_shape.py has the same arithmetic.
#pragma once

#include "common/features.h"
#include "common/halves.h"
#include "hopper/panels.h"
#include "hopper/warpgroups.h"

// A thread has registers for 256 columns of the output, so two consumers share the rows of a wider
// head, and each takes whole panels of V.
#if V_HEAD_DIM > 384
#define OUTPUT_COLUMNS 256
#elif V_HEAD_DIM > 256
#define OUTPUT_COLUMNS 192
#else
#define OUTPUT_COLUMNS V_HEAD_DIM
#endif
constexpr int kColumnParts = V_HEAD_DIM > 256 ? 2 : 1;
constexpr int kValueColumns = kColumnParts * OUTPUT_COLUMNS;

// A config for 16-bit biases also serves one in fp32, which has no room in shared memory.
#define STAGES_MASK (STAGED_MASK && MASK != MASK_BIAS_FP32)

// Blocks that take their tiles from a queue have no last round.
#define SPLITS_LAST (SPLIT_LAST && !RAGGED_BATCH && !SKIP_BLOCKS)

constexpr int kBlockRows = kConsumers / kColumnParts * kConsumerRows;
constexpr int kTileRows = CLUSTER * kBlockRows;  // a cluster's blocks share their keys and values
constexpr int kKeys = NBATCH_FA;

// A consumer's first row in the block, and its first column of the output.
DEVICE int first_row_of(int consumer) { return consumer / kColumnParts * kConsumerRows; }
DEVICE int first_column_of(unsigned consumer) { return consumer % kColumnParts * OUTPUT_COLUMNS; }

// wgmma multiplies two operands of one type, and wants V transposed if that is FP8. So an FP8 cache
// passes through converter.h on its way: K and V to be widened, or V alone to be transposed.
constexpr bool kConvertsValues = FP8_KEYS != FP8_NONE,
               kConvertsKeys = kConvertsValues && !FP8_QUERY;
// Probabilities fit either 16-bit type, and FP8 widens to fp16 in a quarter of the instructions.
#if FP8_KEYS
using ValueElement = Fp16;
#else
using ValueElement = Half;
#endif
constexpr int kConverterWarps = CONVERTERS ? 4 : 1;
constexpr int kFactorBytes = FP8_QUERY ? 1 : 2;
constexpr int kStepWidth = 32 / kFactorBytes;  // of the dimension that one instruction sums over

// In fp32 a row's low parts follow its high ones, in panels of their own.
CONSTEXPR int part_column(int part, int columns) { return part * round_up(columns, 64); }
CONSTEXPR int all_parts(int columns) {
  return kParts == 1 ? columns : part_column(kParts, columns);
}

// The products that make one of fp32. wgmma truncates as it adds, so the small ones come first.
constexpr int kTerms = 2 * kParts - 1;
CONSTEXPR int left_part(int term) { return term == kTerms - 3 ? kLow : kHigh; }
CONSTEXPR int right_part(int term) { return term == kTerms - 2 ? kLow : kHigh; }

// kCount values, each as its parts.
template <int kCount>
struct Halved {
  Halved() = default;
  DEVICE explicit Halved(const float* values) {
    UNROLL for (int i = 0; i < kCount / 2; ++i) {
      const float first = values[2 * i], second = values[2 * i + 1];
      part[kHigh].at[i] = gpu::pack(first, second, ValueElement{});
      if constexpr (kParts == 2) part[kLow].at[i] = low_pair(first, second, part[kHigh].at[i]);
    }
  }

  Words<kCount / 2> part[kParts];
};

// A wide output is staged in two rounds, since there is room for only half of it.
constexpr int kStagedColumns = lesser(V_HEAD_DIM, 128);

using QueryPanels = Panels<kBlockRows, all_parts(HEAD_DIM), kFactorBytes>;
using KeyPanels = Panels<kKeys, all_parts(HEAD_DIM), kFactorBytes>;
using ValuePanels = Panels<kKeys, all_parts(kValueColumns)>;
using OutputPanels = Panels<kWarpRows, kStagedColumns>;

// A buffer for Q as TMA fills it. That differs only in fp32, whose values are not yet in parts.
using LandedQueries = Panels<kBlockRows, all_parts(HEAD_DIM) / kParts, kParts * kFactorBytes>;
DEVICE LandedQueries& landed_queries(QueryPanels& buffer) {
  return reinterpret_cast<LandedQueries&>(buffer);
}

using Scores = float[kKeys / 2];
using Output = float[OUTPUT_COLUMNS / 2];

DEVICE int cluster_rank() { return gpu::block_x() % CLUSTER; }
DEVICE int consumer_warp() { return uniform(warp_index()) - 4 * kFirstConsumer; }
