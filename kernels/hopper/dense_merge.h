// The kernel after a dense launch with SPLIT_LAST, which joins the parts of the last tiles.
#pragma once

#include "hopper/dense_schedule.h"

DEVICE void merge_last_tiles(const AttentionArgs& args, const Settings& settings) {
  constexpr int kLanes = V_HEAD_DIM <= 64 ? 16 : kWarpSize;  // that share a row
  const unsigned number = (gpu::block_x() * kMergeWarps * kWarpSize + gpu::thread_index()) / kLanes;
  Tile tile;
  DenseSchedule(args, settings).locate(settings.whole_tiles + number / kTileRows, tile);
  const int row = tile.first_row + number % kTileRows;
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  if (row < 0 || row >= tile.row_count(args)) return;
  merge_row<kLanes>(args, tile.sequence(args), tile.query(row),
                    dense_partials(args) + number * settings.splits, settings.splits);
}
