// The kernel's sizes, and what it keeps in shared memory. tuner/families/hopper.py mirrors them.
#pragma once

#include "common/sequence.h"
#include "hopper/panels.h"
#include "hopper/ring.h"
#include "hopper/warpgroups.h"

constexpr int kBlockRows = kConsumers * kConsumerRows;
constexpr int kTileRows = CLUSTER * kBlockRows;  // a cluster's blocks share their keys and values
constexpr int kKeys = NBATCH_FA;

using QueryPanels = Panels<kBlockRows, HEAD_DIM>;
using KeyPanels = Panels<kKeys, HEAD_DIM>;
using ValuePanels = Panels<kKeys, V_HEAD_DIM>;
using OutputPanels = Panels<kWarpRows, V_HEAD_DIM>;

// kTileRows query rows of one head, and the keys that they see.
struct Tile {
  DEVICE Sequence sequence(const AttentionArgs& args) const { return Sequence::dense(args, batch); }

  // Where TMA finds one of the head's rows in Q or the output, and one of its keys in K or V.
  DEVICE sm90a::Corner row_corner(int row) const { return {0, row, head, batch}; }
  DEVICE sm90a::Corner key_corner(int key) const { return {0, key, kv_head, batch}; }

  int batch, head, kv_head;
  int first_row;  // may be negative
  KeyRange keys;
  KeyRange head_keys;  // what any row of the head sees; the other keys may hold anything
  int origin;          // the first key of block 0
  int blocks;          // at least 1; 0 marks the end of the work
  bool reads_mask;
};

constexpr int kTileStages = 4;

struct Shared {
  QueryPanels queries[Q_STAGES];
  KeyPanels keys[NSTAGES];
  ValuePanels values[NSTAGES];
#if STAGED_OUTPUT
  OutputPanels outputs[kConsumerWarps];
#endif
  Ring<Q_STAGES, 1> query_ring;
  Ring<NSTAGES, CLUSTER> key_ring, value_ring;
  Ring<kTileStages, 1> tile_ring;
  sm90a::Barrier padded_values[NSTAGES];  // a block has landed whose padding is still to be cleared
  Tile tiles[kTileStages];
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(gpu::shared_memory()); }

DEVICE int cluster_rank() { return gpu::block_x() % CLUSTER; }

using Scores = float[kKeys / 2];
using Output = float[V_HEAD_DIM / 2];
