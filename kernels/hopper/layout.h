// The kernel's sizes, and what it keeps in shared memory. tuner/families/hopper.py mirrors them.
#pragma once

#include "common/sequence.h"
#include "hopper/ring.h"

// One warpgroup produces; each of the others consumes 64 query rows.
constexpr int kWarpgroupThreads = 128, kConsumerRows = 64, kWarpRows = 16;
constexpr int kConsumers = NTHREADS / kWarpgroupThreads - 1, kConsumerWarps = 4 * kConsumers;
constexpr int kBlockRows = kConsumers * kConsumerRows;
constexpr int kTileRows = CLUSTER * kBlockRows;  // a cluster's blocks share their keys and values
constexpr int kKeys = NBATCH_FA;

// The producer keeps few registers and the consumers share the rest.
constexpr int kStartRegisters = 65536 / (OCCUPANCY * NTHREADS) / 8 * 8;
constexpr int kPooledRegisters = kStartRegisters * (kConsumers + 1);
constexpr int kConsumerRegisters = lesser(240, (kPooledRegisters - 24) / kConsumers / 8 * 8);
constexpr int kProducerRegisters = lesser(56, kPooledRegisters - kConsumers * kConsumerRegisters);

// Rows of a tensor as TMA and wgmma want them: panels of 64 columns, swizzled.
template <int kRows, int kColumns>
struct alignas(1024) Panels {
  static constexpr int kWidth = 64, kCount = ceil_div(kColumns, kWidth);
  static constexpr int kRowBytes = 128, kPanelBytes = kRows * kRowBytes;

  // The byte offset of an element, before swizzling. `column` must be a multiple of 8. Swizzling
  // changes nothing where `row` is a multiple of 8 too.
  DEVICE static constexpr int offset(int row, int column) {
    return column / kWidth * kPanelBytes + row * kRowBytes + column % kWidth * 2;
  }

  // The swizzled address, for any row.
  DEVICE char* at(int row, int column) { return bytes + (offset(row, column) ^ row % 8 * 16); }

  char bytes[kCount * kPanelBytes];
};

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

// Returns a value on which all lanes agree. The shuffle proves that to the compiler, which can then
// keep it in a uniform register.
DEVICE int uniform(int value) { return gpu::shuffle(value, 0); }

// A thread's accumulators lie in two rows, 8 apart, and in pairs of adjacent columns.
using Scores = float[kKeys / 2];
using Output = float[V_HEAD_DIM / 2];

DEVICE constexpr int half_of(int accumulator) { return accumulator / 2 % 2; }
DEVICE constexpr int column_of(int accumulator) { return accumulator / 4 * 8 + accumulator % 2; }
DEVICE int lane_column() { return lane_index() % 4 * 2; }
DEVICE int lane_row(int half) { return lane_index() / 4 + 8 * half; }
