// Which rows and keys a block works on, and where they lie.
#pragma once

#include "common/divisor.h"
#include "mma/piece.h"
#include "mma/shape.h"

// How the grid covers a dense batch. Heads run in sections of 2^section_shift, so that a section's
// K and V stay in L2:
//
//   z  the section
//   x  the head within the section (low bits) and the tile of rows (high bits). The last tile comes
//      first, because under a causal mask it takes longest
//   y  the split of the tile's keys
//
// The grid counts a block's BLOCK_HEADS heads as one. With PACK_HEADS the query heads of a KV head
// count as one too: they share tiles, with their rows interleaved.
struct Schedule {
  Divisor heads;  // heads in a batch entry, as the grid counts them
  Divisor group;  // query heads for each KV head
  int section_shift;
  int split_keys;         // keys in each split
  unsigned early_blocks;  // the number of blocks that may start while the previous kernel runs
  bool one_step;          // no tile has more than NBATCH_FA keys; known when compiling
  int summary;            // the place of the mask's MaskBlocks, or -1 if it has none
  Divisor page_size;      // a ragged batch has only this and the first two
};

DEVICE bool starts_early(const Schedule& schedule) {
  const unsigned block =
      (gpu::block_z() * gpu::grid_y() + gpu::block_y()) * gpu::grid_x() + gpu::block_x();
  return kLaunchesOverlap && block < schedule.early_blocks;
}

// A query row. `head` counts within the group that PACK_HEADS packs, and is otherwise 0.
struct Query {
  unsigned head, row;
};

// Addresses the rows of one sequence in a tensor. `first` is row 0 of the first head.
template <class T>
struct Rows {
  template <class Strides>
  DEVICE Rows(T* first, const Strides& strides)
      : first(first), head_bytes(strides.head * sizeof(T)), row_bytes(strides.row * sizeof(T)) {}

  DEVICE T* operator[](Query at) const {
    return moved(first, at.head * head_bytes + at.row * row_bytes);
  }

  DEVICE static T* moved(T* pointer, long long bytes) { return (T*)((char*)pointer + bytes); }

  T* first;
  long long head_bytes, row_bytes;
};

// One block's tile: its sequence, heads, rows and keys.
struct Work {
  DEVICE Work(const AttentionArgs& args, const Schedule& schedule)
      : group(schedule.group), one_step(schedule.one_step) {
    const int shift = schedule.section_shift;
    const unsigned flat_head = (gpu::block_z() << shift) + (gpu::block_x() & ((1u << shift) - 1));
    batch = schedule.heads.quotient(flat_head);
    row_count = sequence(args).q_len * (PACK_HEADS ? group.value : 1);
    first_head = (flat_head - batch * schedule.heads.value) * BLOCK_HEADS;
    last_head = (PACK_HEADS ? args.kv_heads : args.heads) - 1;
    first_row = ((gpu::grid_x() - 1 - gpu::block_x()) >> shift) * TILE_Q;

    seen = sequence(args).keys_seen_by_any(query(0).row, nearest_query(TILE_Q - 1).row);
    cover(seen);
    if (one_step) return;
    keys.begin += split() * schedule.split_keys;
    keys.end = keys.begin + lesser(keys.end - keys.begin, schedule.split_keys);
    seen = seen.within(keys);
  }

  // The piece stays in shared memory, from which its sequence is read at each use.
  DEVICE Work(const AttentionArgs& args, const Schedule& schedule, const Piece& piece)
      : group(schedule.group), page_size(schedule.page_size), piece(&piece), one_step(false) {
    batch = gpu::uniform(piece.sequence.batch);
    row_count = gpu::uniform(piece.sequence.q_len) * (PACK_HEADS ? group.value : 1);
    first_head = gpu::block_x() - schedule.heads.quotient(gpu::block_x()) * schedule.heads.value;
    last_head = first_head;
    first_row = gpu::uniform(piece.first_row);
    keys = seen = {gpu::uniform(piece.keys.begin), gpu::uniform(piece.keys.end)};
  }

  DEVICE Sequence sequence(const AttentionArgs& args) const {
    return RAGGED_BATCH ? piece->sequence : Sequence::dense(args, batch);
  }

  // Makes the steps cover `range`. With a mask they begin on a multiple of 16 keys, so that the
  // mask can be read in aligned vectors.
  DEVICE void cover(KeyRange range) {
    constexpr int kAlignment = MASK == MASK_NONE ? 1 : 16;
    keys = range.empty() ? KeyRange{0, 0} : KeyRange{range.begin & -kAlignment, range.end};
  }

  // Which of the blocks that share the tile's keys this is.
  DEVICE int split() const { return RAGGED_BATCH ? piece->part : one_step ? 0 : gpu::block_y(); }
  DEVICE int splits() const { return RAGGED_BATCH ? piece->parts : one_step ? 1 : gpu::grid_y(); }

  // `which` counts the block's heads. If the problem's heads run out, the block repeats the last
  // one, which writes the same result again.
  DEVICE unsigned head(int which) const {
    return BLOCK_HEADS == 1 ? first_head : lesser(first_head + which, last_head);
  }
  DEVICE unsigned query_head(int which) const {
    return head(which) * (PACK_HEADS ? group.value : 1);
  }
  DEVICE unsigned kv_head(int which) const {
    return PACK_HEADS ? head(which) : group.quotient(head(which));
  }

  DEVICE bool has(int tile_row) const { return tile_row < row_count - first_row; }

  DEVICE Query query(int tile_row) const {
    const unsigned index = first_row + tile_row;
    if (!PACK_HEADS) return {0, index};
    const unsigned row = group.quotient(index);
    return {index - row * group.value, row};
  }

  // A row past the end is replaced by the last row, so that its reads stay in bounds.
  DEVICE Query nearest_query(int tile_row) const {
    return query(lesser(tile_row, row_count - first_row - 1));
  }

  // `tensor` is Q, the output or the mask.
  template <class T, class Strides>
  DEVICE Rows<T> query_rows(const AttentionArgs& args, T* tensor, const Strides& strides,
                            int which) const {
    return {tensor + sequence(args).row_offset(strides, query_head(which), 0u), strides};
  }

  // With pages these are the rows of page 0.
  DEVICE Rows<const KeyElement> key_rows(const AttentionArgs& args, const void* tensor,
                                         const RowStrides& strides, int which) const {
    const long long offset = PAGED_KEYS ? kv_head(which) * strides.head
                                        : sequence(args).key_offset(strides, kv_head(which), 0u);
    return {static_cast<const KeyElement*>(tensor) + offset, strides};
  }

  DEVICE const MaskElement* mask_row(const AttentionArgs& args, int tile_row) const {
    const auto* mask = static_cast<const MaskElement*>(args.mask);
    return query_rows(args, mask, args.mask_strides, warp_head())[nearest_query(tile_row)];
  }

  Divisor group, page_size;
  const Piece* piece;  // of a ragged batch
  bool one_step;
  bool skips = false;        // the steps follow the mask's summary; known when compiling
  int row_count, first_row;  // with PACK_HEADS these count the rows of all the group's heads
  unsigned batch, first_head, last_head;
  KeyRange seen;  // the block's share of the keys that the band leaves to its rows
  KeyRange keys;  // the keys that the steps cover
};
