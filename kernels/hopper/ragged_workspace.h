// What the three kernels of a ragged launch hand each other: the plan, and partial results.
#pragma once

#include "hopper/partial.h"

// A sequence's share of a list, whose work or rows are numbered throughout.
struct alignas(16) Listed {
  DEVICE int row_count(const Settings& settings) const {
    return sequence.q_len * (PACK_HEADS ? settings.group.value : 1);
  }
  DEVICE int row_tiles(const Settings& settings) const {
    return ceil_div(row_count(settings), kTileRows);
  }

  DEVICE void place(const AttentionArgs& args, const Settings& settings, int unit, int row_tile,
                    Tile& tile) const {
    tile.ragged = sequence;
    tile.batch = sequence.batch;
    tile.splits = splits;
    tile.first_partial = first_partial + unit * row_count(settings) * splits;
    tile.place(args, settings, unit, row_tile);
  }

  unsigned first, count;
  int splits;         // of the keys of each of its tiles
  int first_partial;  // where splits > 1
  int section_heads;  // how many of its heads L2 holds at a time
  Sequence sequence;
};

// The sequence of a list that has this number, or null. The search starts at `next` and leaves it
// there, so numbers must rise from one call to the next. A whole warp calls this.
DEVICE const Listed* find_listed(const Listed* list, int size, int& next, unsigned number) {
  for (; next < size; next += kWarpSize) {
    const Listed& listed = list[lesser(next + lane_index(), size - 1)];
    if (const unsigned lanes = sm90a::ballot(number - listed.first < listed.count)) {
      next += gpu::lowest_bit(lanes);
      return list + next;
    }
  }
  return nullptr;
}

struct alignas(256) RaggedWorkspace {
  DEVICE static RaggedWorkspace& of(const AttentionArgs& args) {
    return *static_cast<RaggedWorkspace*>(args.workspace);
  }

  DEVICE Listed* to_attend() { return reinterpret_cast<Listed*>(this + 1); }
  DEVICE Listed* to_merge(const AttentionArgs& args) { return to_attend() + args.batch; }
  DEVICE Partial* partials(const AttentionArgs& args) {
    return reinterpret_cast<Partial*>(to_merge(args) + args.batch);
  }

  int merged_sequences;
  unsigned merged_rows;

  struct {  // of ragged_queues.h
    sm90a::Counter next_tile[2];
    unsigned end_tile[2];
    int first_streaming;   // the first sequence of the second queue
    int streaming_blocks;  // how many blocks begin with that queue
  } queues;

  struct {  // of ragged_runs.h
    unsigned length, team_blocks;
  } runs;
};
