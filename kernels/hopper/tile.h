// A piece of work, as the scheduling warp describes it to the others.
#pragma once

#include "common/divisor.h"
#include "common/score.h"
#include "common/sequence.h"
#include "common/sm90a_async.h"
#include "hopper/shape.h"

// The launch's integers.
struct Settings {
  int section_heads;  // of a dense batch; see dense_schedule.h
  Divisor group;      // query heads for each KV head
  Divisor box_keys;   // of paged keys: how many one copy moves, which divides a page and a block
  int whole_tiles;    // with SPLIT_LAST, the keys of all later tiles are split
  int splits;         // into this many parts
};

constexpr bool kSplitsTiles = RAGGED_BATCH || SPLITS_LAST;

struct Query {
  int head, row;
};

// kTileRows rows of one head, and the keys that they see. With PACK_HEADS the query heads of a KV
// head count as one, with their rows interleaved.
struct Tile {
  DEVICE Sequence sequence(const AttentionArgs& args) const {
    return RAGGED_BATCH ? ragged : Sequence::dense(args, batch);
  }

  DEVICE int row_count(const AttentionArgs& args) const {
    return sequence(args).q_len * (PACK_HEADS ? group.value : 1);
  }

  DEVICE Query query(int row) const {
    if (!PACK_HEADS) return {head, row};
    const int token = group.quotient(greater(row, 0));
    return {head + greater(row, 0) - token * int(group.value), token};
  }

  // The keys that any of `rows` rows from `first` on sees. The rows may lie outside the sequence,
  // partly or wholly.
  DEVICE KeyRange keys_of_rows(const AttentionArgs& args, int first, int rows) const {
    const int begin = greater(first, 0), last = lesser(first + rows, row_count(args)) - 1;
    if (begin > last) return {0, 0};
    return sequence(args).keys_seen_by_any(query(begin).row, query(last).row);
  }

  // `unit` counts heads as tiles do, and `row_tile` counts from the first. If the rows do not fill
  // the tiles, the first is the partial one and starts before row 0, because a causal mask makes it
  // the cheapest.
  DEVICE void place(const AttentionArgs& args, const Settings& settings, int unit, int row_tile) {
    group = settings.group;
    head = PACK_HEADS ? unit * group.value : unit;
    kv_head = PACK_HEADS ? unit : group.quotient(unit);
    const int rows = row_count(args);
    first_row = round_up(rows, kConsumerRows) - (ceil_div(rows, kTileRows) - row_tile) * kTileRows;
  }

  // Which of its blocks this part of a split tile takes, if all parts are alike.
  DEVICE Range even_part() const {
    const int each = ceil_div(blocks, splits);
    return {split * each, (split + 1) * each};
  }

  // Where TMA finds one of the head's rows in Q or the output, and a key that is not paged.
  DEVICE sm90a::Corner row_corner(int row) const {
    return {0, RAGGED_BATCH ? ragged.row_start + row : row, head, RAGGED_BATCH ? 0 : batch};
  }
  DEVICE sm90a::Corner key_corner(int key) const {
    return {0, RAGGED_BATCH ? ragged.key_start + key : key, kv_head, RAGGED_BATCH ? 0 : batch};
  }

  int batch, head, kv_head;
  int first_row;  // may be negative
  KeyRange keys;
  KeyRange head_keys;  // what any row of the head sees; the other keys may hold anything
  int origin;          // the first key of block 0
  int blocks;          // at least 1; 0 marks the end of the work
  bool reads_mask;
  Divisor group;
  Descales descales;

  union {
    Sequence ragged;
    long long mask_start;  // of a dense batch: where the head's rows begin in the mask
  };
  int splits, split;  // a tile's keys may be split, and this is then one of the parts
  int first_partial;  // where the partial results of its head's row 0 would be
};

// How many heads a sequence has, as tiles count them.
DEVICE int head_units(const AttentionArgs& args) { return PACK_HEADS ? args.kv_heads : args.heads; }
