// What the thread blocks share in global memory, and the order in which they take their work.
#pragma once

#include "hopper/backward/layout.h"

// Every head's rows are cut into blocks of kStepRows, which are numbered across heads and batch. A
// group is a KV head and its query heads, and groups are numbered across the batch too.
class Workspace {
 public:
  DEVICE explicit Workspace(const BackwardArgs& args) : args_(args) {}

  DEVICE int groups() const { return args_.batch * args_.kv_heads; }
  DEVICE int heads_of_group() const { return unsigned(args_.heads) / args_.kv_heads; }
  DEVICE int blocks_of_head() const { return ceil_div(args_.q_len, kStepRows); }
  DEVICE int blocks_of_group() const { return heads_of_group() * blocks_of_head(); }
  DEVICE int blocks() const { return args_.batch * args_.heads * blocks_of_head(); }
  DEVICE int block(int batch, int head, int row) const {
    return (batch * args_.heads + head) * blocks_of_head() + unsigned(row) / kStepRows;
  }

  DEVICE Slice* sums(unsigned block) const {
    return static_cast<Slice*>(args_.workspace) + size_t(block) * kSlices;
  }
  DEVICE StepTerms* terms(unsigned block) const {
    return reinterpret_cast<StepTerms*>(sums(blocks())) + block;
  }

  // The counters all start at 0.
  DEVICE sm90a::Counter* counters() const {
    return reinterpret_cast<sm90a::Counter*>(terms(blocks()));
  }
  DEVICE int counter_count() const { return kQueues + groups() + blocks() * kPieces; }
  DEVICE sm90a::Counter& tiles_taken() const { return counters()[0]; }
  DEVICE sm90a::Counter& blocks_taken_to_prepare() const { return counters()[kQueues / 3]; }
  DEVICE sm90a::Counter& blocks_taken_to_finish() const { return counters()[kQueues / 3 * 2]; }
  DEVICE sm90a::Counter& blocks_prepared(int group) const { return counters()[kQueues + group]; }
  DEVICE sm90a::Counter& tiles_added(int block, int piece) const {
    return counters()[kQueues + groups() + block * kPieces + piece];
  }

 private:
  static constexpr int kQueues = 96;  // each of the three has a cache line to itself

  const BackwardArgs& args_;
};

// Groups are taken a few at a time, so that their rows and sums stay in L2. Within such a section
// the first keys come first: a causal mask makes them the longest, and ORDERED adds them first.
// The last section is wider, so that its short tiles can even out the blocks' ends.
struct Schedule {
  DEVICE static int tiles_of_group(const AttentionArgs& args) {
    return ceil_div(args.kv_len, kTileKeys);
  }

  DEVICE unsigned section_start(unsigned group) const {
    return group >= last_section ? last_section : group - group % section_groups;
  }

  DEVICE Tile place(const BackwardArgs& args, unsigned index) const {
    const unsigned groups = Workspace(args).groups(), key_tiles = tiles_of_group(args);
    if (index >= groups * key_tiles) return {0, 0, -1};
    const unsigned first = section_start(index / key_tiles), inside = index - first * key_tiles;
    const unsigned width = first == last_section ? groups - first : section_groups;
    const unsigned group = first + inside % width;

    Tile tile;
    tile.batch = group / args.kv_heads;
    tile.kv_head = group % args.kv_heads;
    tile.first_key = inside / width * kTileKeys;
    const Sequence sequence = tile.sequence(args);
    const int last_key = lesser(tile.first_key + kTileKeys, sequence.kv_len) - 1;
    const RowRange rows = sequence.rows_seeing_any(tile.first_key, last_key);
    tile.first_row = unsigned(rows.begin) / kStepRows * kStepRows;
    tile.last_row = rows.empty() ? -1 : unsigned(rows.end - 1) / kStepRows * kStepRows;
    tile.first_head = tile.kv_head * Workspace(args).heads_of_group();
    tile.last_head = tile.first_head + Workspace(args).heads_of_group() - 1;
    return tile;
  }

  unsigned section_groups;
  unsigned last_section;     // its first group, a multiple of section_groups
  unsigned prepared_groups;  // by the first kernel
};

// The tiles that add to a block of rows, numbered within their group.
DEVICE Range tiles_adding_to(const Sequence& sequence, int first_row) {
  const int last_row = lesser(first_row + kStepRows, sequence.q_len) - 1;
  const KeyRange keys = sequence.keys_seen_by_any(first_row, last_row);
  if (keys.empty()) return {0, 0};
  return {int(unsigned(keys.begin) / kTileKeys), ceil_div(keys.end, kTileKeys)};
}
