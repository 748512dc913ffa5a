// Which tiles a block works on. One warp decides, and tells the others through the tile ring.
#pragma once

#include "hopper/dense_schedule.h"
#include "hopper/layout.h"
#include "hopper/padding.h"
#include "hopper/ragged_queues.h"
#include "hopper/ragged_runs.h"

#if EQUAL_RUNS
using Schedule = RunSchedule;
#elif RAGGED_BATCH
using Schedule = QueueSchedule;
#else
using Schedule = DenseSchedule;
#endif

// Blocks start where a copy from a page or a halved block does, or where the mask can be read in
// aligned vectors.
DEVICE int block_origin(const Settings& settings, int key) {
  if (kParts == 2) return unsigned(key) / kKeys * kKeys;
  if (PAGED_KEYS) return settings.box_keys.quotient(key) * settings.box_keys.value;
  return key & (MASK == MASK_BOOL || STAGES_MASK || SKIP_BLOCKS ? -16 : -2);
}

DEVICE void set_keys(const Settings& settings, Tile& tile, KeyRange keys) {
  tile.keys = keys.empty() ? KeyRange{0, 0} : keys;
  tile.origin = block_origin(settings, tile.keys.begin);
  tile.blocks = greater(ceil_div(tile.keys.end - tile.origin, kKeys), 1);
}

DEVICE void choose_keys(const AttentionArgs& args, const Settings& settings,
                        const Schedule& schedule, Tile& tile) {
  set_keys(settings, tile,
           tile.keys_of_rows(args, tile.first_row, kTileRows).within(tile.head_keys));
  if (!kSplitsTiles || tile.splits == 1) return;
  const Range part = schedule.part(tile).within({0, tile.blocks});
  const KeyRange keys{tile.origin + part.begin * kKeys, tile.origin + part.end * kKeys};
  set_keys(settings, tile, keys.within(tile.keys));
}

// The scheduling warp's loop. A final tile with no blocks tells the other warps to stop.
DEVICE void schedule_tiles(const AttentionArgs& args, const Settings& settings) {
  Schedule schedule(args, settings);
  Padding padding;
  for (unsigned turn = 0;; ++turn) {
    // A tile that is taken from a queue too early would be kept from a block that falls idle.
    if (kQueuesTiles && turn > 0) shared().nearly_loaded.wait((turn - 1) % 2);
    Tile tile = {};
    if (schedule.place(turn, tile)) {
      const Sequence sequence = tile.sequence(args);
      tile.head_keys = sequence.keys_seen_by_any(0, sequence.q_len - 1);
      tile.reads_mask = MASK != MASK_NONE;
      if (MASK != MASK_NONE) tile.mask_start = sequence.row_offset(args.mask_strides, tile.head, 0);
      tile.descales = Descales(args, tile.batch, tile.kv_head);
      if (is_padding_mask(args)) padding.apply(args, tile);
      choose_keys(args, settings, schedule, tile);
    }
    sm90a::Barrier& written = shared().tile_ring.claim(turn);
#if SKIP_BLOCKS
    if (tile.blocks > 0) shared().visible[turn % kTileStages].find(args, tile);
#endif
    gpu::sync_warp();
    if (lane_index() == 0) shared().tiles[turn % kTileStages] = tile;
    written.arrive_as_warp();
    gpu::sync_warp();
    if (tile.blocks == 0) return;
  }
}
