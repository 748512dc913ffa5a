// How a block's threads and registers are shared out, and where a thread's accumulators lie.
#pragma once

#include "common/numbers.h"
#include "common/sm90a_async.h"

// One warpgroup produces; each of the others consumes, and owns 64 rows of its products.
constexpr int kWarpgroupThreads = 128, kConsumerRows = 64, kWarpRows = 16;

// One more may work in the background: on rows in the backward pass, on FP8 in the forward pass.
#if BACKGROUND_ROWS || CONVERTERS
constexpr int kBackgroundGroups = 1;
#else
constexpr int kBackgroundGroups = 0;
#endif
constexpr int kFirstConsumer = 1 + kBackgroundGroups;
constexpr int kConsumers = NTHREADS / kWarpgroupThreads - kFirstConsumer,
              kConsumerWarps = 4 * kConsumers;

// The producer keeps few registers and the consumers share the rest. Forward, it needs more where
// it looks tiles or blocks up, or converts FP8.
#if defined(SKIP_BLOCKS) && (SKIP_BLOCKS || RAGGED_BATCH || FP8_KEYS || DTYPE == DTYPE_FP32)
constexpr int kLeastProducerRegisters = 32, kBackgroundRegisters = 32;
#else
constexpr int kLeastProducerRegisters = 24, kBackgroundRegisters = 40;
#endif
constexpr int kStartRegisters = 65536 / (OCCUPANCY * NTHREADS) / 8 * 8;
constexpr int kPooledRegisters =
    kStartRegisters * (kConsumers + kFirstConsumer) - kBackgroundGroups * kBackgroundRegisters;
constexpr int kConsumerRegisters =
    lesser(240, (kPooledRegisters - kLeastProducerRegisters) / kConsumers / 8 * 8);
constexpr int kProducerRegisters = lesser(56, kPooledRegisters - kConsumers * kConsumerRegisters);

// Returns a value on which all lanes agree. The shuffle proves that to the compiler, which can then
// keep it in a uniform register.
DEVICE int uniform(int value) { return gpu::shuffle(value, 0); }

// The lane's index, for addresses that are needed once a tile. The assembler would keep those for
// all tiles, and spill them; but it moves no shuffle out of a loop.
DEVICE int unhoisted_lane() { return gpu::shuffle(lane_index(), lane_index()); }

// A whole warp calls this, and draws one number.
DEVICE int take_for_warp(sm90a::Counter& counter) {
  return uniform(lane_index() == 0 ? counter.take_next() : 0);
}

// A thread's accumulators lie in two rows, 8 apart, and in pairs of adjacent columns.
DEVICE constexpr int half_of(int accumulator) { return accumulator / 2 % 2; }
DEVICE constexpr int column_of(int accumulator) { return accumulator / 4 * 8 + accumulator % 2; }
DEVICE int lane_column() { return lane_index() % 4 * 2; }
DEVICE int lane_row(int half) { return lane_index() / 4 + 8 * half; }

// The largest value among the four lanes that share a row.
DEVICE float row_max(float value) {
  value = gpu::max(value, gpu::shuffle_xor(value, 1));
  return gpu::max(value, gpu::shuffle_xor(value, 2));
}

// Writes one of a thread's two rows straight from registers. `word(i)` packs accumulators 2i and
// 2i + 1. Neighbouring lanes swap a word first, so that four lanes fill a 32-byte sector.
template <int kColumns, class Word>
DEVICE void store_row(Element* row, bool exists, int half, Word word, int columns = kColumns) {
  const bool odd = lane_index() % 2;
  Element* target = row + odd * 8 + lane_index() % 4 / 2 * 4;
  UNROLL for (int column = 0; column < kColumns; column += 16) {
    const unsigned left = word(column / 4 + half);
    const unsigned right = column + 8 < kColumns ? word(column / 4 + half + 2) : 0;
    const unsigned swapped = gpu::shuffle_xor(int(odd ? left : right), 1);
    if (exists && column + odd * 8 < columns) {
      *reinterpret_cast<Words<2>*>(target + column) = {odd ? swapped : left, odd ? right : swapped};
    }
  }
}
