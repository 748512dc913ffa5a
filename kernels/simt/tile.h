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

  // KV heads run in sets of `heads_together`, whose K and V stay in L2. Blocks are numbered from
  // the end of the grid. So the last rows of a set, which see the most keys under a causal mask,
  // start first, and the launch ends on the cheapest tiles of a full set.
  DEVICE Tile(const AttentionArgs& args, int splits, int heads_together)
      : group(args.heads / args.kv_heads) {
    const unsigned tiles = ceil_div(args.q_len * group, TILE_Q);
    const unsigned block = gpu::grid_x() - 1 - gpu::block_x();
    const unsigned index = block / splits;
    const unsigned first_head = index / (tiles * heads_together) * heads_together;
    const unsigned heads =
        lesser<unsigned>(heads_together, args.batch * args.kv_heads - first_head);
    const unsigned rank = index - first_head * tiles, head = first_head + rank % heads;
    split = block % splits;
    batch = head / args.kv_heads;
    rows = sequence(args).q_len * group;
    kv_head = head % args.kv_heads;
    first_row = rank / heads * TILE_Q;
  }

  DEVICE Sequence sequence(const AttentionArgs& args) const { return Sequence::dense(args, batch); }

  DEVICE Row row(int index) const {
    const unsigned packed = lesser<unsigned>(first_row + index, rows - 1);
    return {int(kv_head * group + packed % group), int(packed / group), first_row + index < rows};
  }

  DEVICE KeyRange keys_seen_by_all_rows(const AttentionArgs& args) const {
    return sequence(args).keys_seen_by_all(row(0).position, row(TILE_Q - 1).position);
  }

  // This block's share of the keys that the band and the padding leave. Shares are whole steps.
  DEVICE KeyRange keys_to_visit(const AttentionArgs& args, int splits) const {
    KeyRange keys = sequence(args).keys_seen_by_any(row(0).position, row(TILE_Q - 1).position);
    if (is_padding_mask(args)) {
      keys = trim_shared_padding(args, mask_row(args, sequence(args), kv_head * group, 0), group,
                                 keys);
    }
    if (keys.empty()) return {0, 0};
    const int first_step = keys.begin / NBATCH_FA;
    const int share = ceil_div(ceil_div(keys.end, NBATCH_FA) - first_step, splits);
    const int begin = (first_step + split * share) * NBATCH_FA;
    return {greater(begin, keys.begin), begin + lesser(share * NBATCH_FA, keys.end - begin)};
  }

  unsigned group;            // query heads for each KV head
  unsigned rows, first_row;  // these count the rows of all the group's heads
  int split, batch, kv_head;
};
