// What a block keeps in shared memory.
#pragma once

#include "hopper/ring.h"
#include "hopper/tile.h"
#include "hopper/visible_blocks.h"

constexpr int kTileStages = 4;
constexpr int kKeyStages = kConvertsKeys ? CONVERTED_STAGES : NSTAGES;
constexpr int kValueStages = kConvertsValues ? CONVERTED_STAGES : NSTAGES;

constexpr int kMaskChunks = kKeys * sizeof(MaskElement) / 16;  // in a row of a block

// Where the cost of tiles is not known beforehand, blocks take them from a queue.
constexpr bool kQueuesTiles = (RAGGED_BATCH && !EQUAL_RUNS) || SKIP_BLOCKS;

// The type in which exact_sum.h keeps its running sums of the output.
#if OUTPUT_COLUMNS > 128
using SumElement = Bf16;
#else
using SumElement = float;
#endif

struct Shared {
  QueryPanels queries[Q_STAGES];
  KeyPanels keys[kKeyStages];
#if FP8_QUERY
  Panels<kValueColumns, kValueStages * kKeys, 1> transposed_values;  // the stages side by side
#elif !LATENT_VALUES
  ValuePanels values[kValueStages];
#endif
#if FP8_KEYS && !FP8_QUERY
  Panels<kKeys, HEAD_DIM, 1> stored_keys[NSTAGES];
#endif
#if FP8_KEYS
  Panels<kKeys, kValueColumns, 1> stored_values[NSTAGES];
#endif
#if STAGED_OUTPUT
  OutputPanels outputs[kConsumerWarps];
#endif
#if SUM_STEPS
  Words<4> sums[kConsumerWarps][OUTPUT_COLUMNS * sizeof(SumElement) / 32][kWarpSize];
#endif
#if SHARE_SCORES
  Vector<float, 4> half_scores[kConsumers][kKeys / 8 / SHARE_SCORES][kWarpgroupThreads];
#endif
#if STAGES_MASK
  // An odd pitch spreads the rows over the banks, and has room for a bias that is not aligned.
  Words<4> masks[kConsumerWarps][kWarpRows][kMaskChunks | 1];
#endif
#if SKIP_BLOCKS
  VisibleBlocks visible[kTileStages];
#endif

  Ring<Q_STAGES, 1> query_ring;
  Ring<kKeyStages, kConvertsKeys ? 1 : CLUSTER> key_ring;
  Ring<kValueStages, kConvertsValues ? 1 : CLUSTER> value_ring;
  Ring<NSTAGES, CLUSTER> stored_key_ring, stored_value_ring;
  Ring<kTileStages, 1> tile_ring;
  sm90a::Barrier padded_values[NSTAGES];  // a block has landed whose padding is still to be cleared
  sm90a::Barrier nearly_loaded;  // few of the newest tile's blocks are still to be asked for
  Tile tiles[kTileStages];
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(gpu::shared_memory()); }

// Latent values are the keys' first panels, so the two share their buffers and their ring.
#if LATENT_VALUES
DEVICE auto& value_ring() { return shared().key_ring; }
DEVICE auto& value_buffer(unsigned turn) { return shared().keys[turn % kKeyStages]; }
#else
DEVICE auto& value_ring() { return shared().value_ring; }
#if !FP8_QUERY
DEVICE auto& value_buffer(unsigned turn) { return shared().values[turn % kValueStages]; }
#endif
#endif

DEVICE const Tile& await_tile(unsigned turn) {
  shared().tile_ring.await(turn);
  return shared().tiles[turn % kTileStages];
}
