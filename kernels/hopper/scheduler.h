// Which tiles a block works on. One warp decides, and tells the others through the tile ring.
#pragma once

#include "common/mask.h"
#include "hopper/layout.h"

// Deals out the tiles in rounds, one to each cluster. Heads are taken a section at a time, so that
// their keys and values stay in L2. Under a causal mask later rows cost more, which two
// alternations even out: sections take their rows in rising and falling order by turns, so that the
// last one ends on its cheapest tiles, and odd rounds go through the clusters backwards. Each
// cluster's share then comes within about 1% of what a dynamic queue would give it.
class Schedule {
 public:
  DEVICE Schedule(const AttentionArgs& args, int section_heads)
      : args_(args), section_heads_(section_heads), row_tiles_(ceil_div(args.q_len, kTileRows)) {}

  // Sets the tile's place, or returns false when the work is done.
  DEVICE bool place(unsigned round, Tile& tile) const {
    const unsigned clusters = gpu::grid_x() / CLUSTER, cluster = gpu::block_x() / CLUSTER;
    const unsigned heads = args_.batch * args_.heads, total = heads * row_tiles_;
    const unsigned index = round * clusters + (round % 2 ? clusters - 1 - cluster : cluster);
    if (index >= total) return false;

    const unsigned from_end = total - 1 - index, section_tiles = section_heads_ * row_tiles_;
    const unsigned section = from_end / section_tiles, inside = from_end % section_tiles;
    const unsigned first_head = section * section_heads_;
    const unsigned width = lesser(section_heads_, heads - first_head);
    const unsigned head = heads - 1 - (first_head + inside % width);
    const unsigned row_tile = section % 2 ? row_tiles_ - 1 - inside / width : inside / width;
    tile.batch = head / args_.heads;
    tile.head = head % args_.heads;
    tile.kv_head = unsigned(tile.head) / (unsigned(args_.heads) / args_.kv_heads);
    // If the rows do not fill the tiles, the first tile is the partial one and starts before row 0,
    // because a causal mask makes it the cheapest.
    tile.first_row = round_up(args_.q_len, kConsumerRows) - (row_tiles_ - row_tile) * kTileRows;
    return true;
  }

 private:
  const AttentionArgs& args_;
  const unsigned section_heads_, row_tiles_;
};

// Narrows a tile's keys to those that a padding mask leaves. The answer is kept for the next tile,
// which often has the same row of the mask.
class Padding {
 public:
  DEVICE void apply(const AttentionArgs& args, Tile& tile) {
    const Sequence sequence = tile.sequence(args);
    const MaskElement* row = mask_row(args, sequence, tile.head, 0);
    if (row != row_) {
      row_ = row;
      keys_ = trim_padding(args, row, {0, sequence.kv_len});
      neutral_ = keys_.empty() || (args.mask_strides.key == 1 && is_neutral());
    }
    tile.head_keys = tile.head_keys.within(keys_);
    tile.reads_mask = !neutral_;
  }

 private:
  // Whether the mask changes no score of the remaining keys.
  DEVICE bool is_neutral() const {
    const int lane = lane_index();
    bool changes = mask_bias(row_[lesser(keys_.begin + lane, keys_.end - 1)]) != 0 ||
                   mask_bias(row_[greater(keys_.end - 1 - lane, keys_.begin)]) != 0;
    // Between those two ends the row can be read 16 aligned bytes at a time.
    constexpr unsigned kNeutral = MASK == MASK_BOOL ? 0x01010101 : 0;
    const auto first = (reinterpret_cast<unsigned long long>(row_ + keys_.begin) + 15) / 16;
    const int count = reinterpret_cast<unsigned long long>(row_ + keys_.end) / 16 - first;
    NO_UNROLL for (int i = lane; i < count; i += kWarpSize) {
      const Words<4> words = reinterpret_cast<const Words<4>*>(first * 16)[i];
      for (unsigned word : words.at) changes |= word != kNeutral;
    }
    return !gpu::warp_any(changes);
  }

  const MaskElement* row_ = nullptr;
  KeyRange keys_;
  bool neutral_;
};

// The keys that any of `rows` rows from `first_row` on sees. The rows may lie outside the sequence,
// partly or wholly.
DEVICE KeyRange keys_of_rows(const Sequence& sequence, int first_row, int rows) {
  const int first = greater(first_row, 0), last = lesser(first_row + rows, sequence.q_len) - 1;
  return first <= last ? sequence.keys_seen_by_any(first, last) : KeyRange{0, 0};
}

// The scheduling warp's loop. A final tile with no blocks tells the other warps to stop.
DEVICE void schedule_tiles(const AttentionArgs& args, int section_heads) {
  const Schedule schedule(args, section_heads);
  Padding padding;
  for (unsigned turn = 0;; ++turn) {
    Tile tile = {};
    if (schedule.place(turn, tile)) {
      const Sequence sequence = tile.sequence(args);
      tile.head_keys = sequence.keys_seen_by_any(0, sequence.q_len - 1);
      tile.reads_mask = MASK != MASK_NONE;
      if (is_padding_mask(args)) padding.apply(args, tile);
      tile.keys =
          keys_of_rows(tile.sequence(args), tile.first_row, kTileRows).within(tile.head_keys);
      if (tile.keys.empty()) tile.keys = {0, 0};
      tile.origin = tile.keys.begin & ~1;  // so that the mask can be read in pairs
      tile.blocks = greater(ceil_div(tile.keys.end - tile.origin, kKeys), 1);
    }
    if (lane_index() == 0) {
      sm90a::Barrier& written = shared().tile_ring.claim(turn);
      shared().tiles[turn % kTileStages] = tile;
      written.arrive();
    }
    gpu::sync_warp();
    if (tile.blocks == 0) return;
  }
}

DEVICE const Tile& await_tile(unsigned turn) {
  shared().tile_ring.await(turn);
  return shared().tiles[turn % kTileStages];
}
