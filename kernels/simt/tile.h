// Which rows and keys a block works on.
#pragma once

#include "simt/shape.h"

// Steps begin on multiples of NBATCH_FA.
DEVICE int first_step_key(KeyRange keys) { return unsigned(keys.begin) / NBATCH_FA * NBATCH_FA; }

// A tile's rows run through the query heads of one KV head, and then through the positions. Heads
// that share keys therefore share their loads, and a decoding step needs only one tile.
struct Tile {
  struct Row {
    int head, position;
    bool exists;  // a row past the end repeats the last one and is not stored
  };

  // Heads run in sets of `heads_together`. The grid is counted from its end, so that a set's last
  // rows, which see most keys, start first, and a full set's cheapest tiles fill the tail.
  DEVICE Tile(const AttentionArgs& args, int splits, int heads_together)
      : group(args.heads / args.kv_heads), rows(args.q_len * group) {
    const unsigned tiles = ceil_div(rows, TILE_Q), block = gpu::grid_x() - 1 - gpu::block_x();
    const unsigned index = block / splits;
    const unsigned first_head = index / (tiles * heads_together) * heads_together;
    const unsigned heads =
        lesser<unsigned>(heads_together, args.batch * args.kv_heads - first_head);
    const unsigned rank = index - first_head * tiles, head = first_head + rank % heads;
    split = block % splits;
    batch = head / args.kv_heads;
    kv_head = head % args.kv_heads;
    first_row = rank / heads * TILE_Q;
  }

  DEVICE Row row(int index) const {
    const unsigned packed = lesser<unsigned>(first_row + index, rows - 1);
    return {int(kv_head * group + packed % group), int(packed / group), first_row + index < rows};
  }

  DEVICE KeyRange keys_seen_by_all_rows(const AttentionArgs& args) const {
    return keys_seen_by_all(args, row(0).position, row(TILE_Q - 1).position);
  }

  // This block's share of the keys that matter. The shares meet on whole steps.
  DEVICE KeyRange keys_to_visit(const AttentionArgs& args, int splits) const {
    KeyRange keys = keys_seen_by_any(args, row(0).position, row(TILE_Q - 1).position);
    if (is_padding_mask(args)) {
      keys = trim_shared_padding(args, mask_row(args, batch, kv_head * group, 0), group, keys);
    }
    if (keys.empty()) return {0, 0};
    const int first_step = keys.begin / NBATCH_FA;
    const int share = ceil_div(ceil_div(keys.end, NBATCH_FA) - first_step, splits);
    const int begin = (first_step + split * share) * NBATCH_FA;
    return {greater(begin, keys.begin), begin + lesser(share * NBATCH_FA, keys.end - begin)};
  }

  unsigned group, rows, first_row;
  int split, batch, kv_head;
};
