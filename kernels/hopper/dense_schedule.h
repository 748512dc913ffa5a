// The order in which the tiles of a dense batch are dealt out.
#pragma once

#include "hopper/halved_blocks.h"
#include "hopper/partial.h"

DEVICE sm90a::Counter& dense_queue(const AttentionArgs& args) {
  return *static_cast<sm90a::Counter*>(args.workspace);
}

DEVICE Partial* dense_partials(const AttentionArgs& args) {
  return static_cast<Partial*>(kParts == 2 ? halved_values(args).end() : args.workspace);
}

// Deals out the tiles in rounds, one to each cluster. Heads are taken a section at a time, so that
// their keys and values stay in L2. Under a causal mask later rows cost more, which two
// alternations even out: sections take their rows in rising and falling order by turns, so that the
// last one ends on its cheapest tiles, and odd rounds go through the clusters backwards. Each
// cluster's share then comes within about 1% of what a queue would give it. Only where a mask
// decides what a tile costs do blocks take them from a queue, in the same order.
//
// The last round may leave many clusters idle. With SPLIT_LAST its tiles are dealt out in parts.
class DenseSchedule {
 public:
  DEVICE DenseSchedule(const AttentionArgs& args, const Settings& settings)
      : args_(args),
        settings_(settings),
        row_tiles_(ceil_div(args.q_len * (PACK_HEADS ? settings.group.value : 1), kTileRows)) {}

  // Sets the tile's place, or returns false when the work is done.
  DEVICE bool place(unsigned round, Tile& tile) const {
    unsigned index = index_in(round);
    tile.splits = 1;
    if (SPLITS_LAST && index >= settings_.whole_tiles) {
      const unsigned piece = index - settings_.whole_tiles;
      tile.splits = settings_.splits, tile.split = piece % tile.splits;
      index = settings_.whole_tiles + piece / tile.splits;
    }
    if (index >= args_.batch * head_units(args_) * row_tiles_) return false;
    locate(index, tile);
    if (SPLITS_LAST) {
      tile.first_partial =
          ((index - settings_.whole_tiles) * kTileRows - tile.first_row) * tile.splits;
    }
    return true;
  }

  DEVICE static Range part(const Tile& tile) { return tile.even_part(); }

  DEVICE void locate(unsigned index, Tile& tile) const {
    const unsigned units = head_units(args_), heads = args_.batch * units,
                   total = heads * row_tiles_;
    const unsigned section_heads = settings_.section_heads;
    const unsigned from_end = total - 1 - index, section_tiles = section_heads * row_tiles_;
    const unsigned section = from_end / section_tiles, inside = from_end % section_tiles;
    const unsigned first_head = section * section_heads;
    const unsigned width = lesser(section_heads, heads - first_head);
    const unsigned head = heads - 1 - (first_head + inside % width);
    const unsigned row_tile = section % 2 ? row_tiles_ - 1 - inside / width : inside / width;
    tile.batch = head / units;
    tile.place(args_, settings_, head % units, row_tile);
  }

 private:
  DEVICE unsigned index_in(unsigned round) const {
    const unsigned clusters = gpu::grid_x() / CLUSTER, cluster = gpu::block_x() / CLUSTER;
    if (SKIP_BLOCKS && round > 0) return clusters + take_for_warp(dense_queue(args_));
    return round * clusters + (round % 2 ? clusters - 1 - cluster : cluster);
  }

  const AttentionArgs& args_;
  const Settings& settings_;
  const unsigned row_tiles_;
};
