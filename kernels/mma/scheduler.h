// Which rows and keys a block works on, and where they lie.
#pragma once

#include "common/mask.h"
#include "mma/shape.h"

// Divides numbers below 2^31 in two instructions rather than twenty, which a block with one short
// step would feel. The host has prepared the multiplier.
struct Divisor {
  DEVICE unsigned quotient(unsigned number) const { return 1ULL * number * multiplier >> shift; }

  unsigned value, multiplier, shift;
};

// With PACK_HEADS the query heads of one KV head share tiles, their rows interleaved, and count as
// one head here. So do a block's BLOCK_HEADS heads in the grid.
//
// The grid runs through sections of 2^section_shift heads along z, so that a section's K and V stay
// in L2. Along x go its heads and then its tiles, the last first: under a causal mask that is the
// longest. Along y go the splits of a tile's keys.
struct Schedule {
  Divisor heads, group;  // a batch entry, as the grid counts them; query heads a KV head
  int section_shift, split_keys;
  unsigned early_blocks;  // so many may start while the previous kernel is running
  bool one_step;          // no tile has more than NBATCH_FA keys; known when compiling
};

DEVICE bool starts_early(const Schedule& schedule) {
  const unsigned block =
      (gpu::block_z() * gpu::grid_y() + gpu::block_y()) * gpu::grid_x() + gpu::block_x();
  return kLaunchesOverlap && block < schedule.early_blocks;
}

// `head` counts within a packed group.
struct Query {
  unsigned head, row;
};

// A tensor's rows, from one head of one batch entry on.
template <class T>
struct Rows {
  template <class Strides>
  DEVICE Rows(T* tensor, const Strides& strides, unsigned batch, unsigned head)
      : first(tensor + (batch * strides.batch + head * strides.head)),
        head_bytes(strides.head * sizeof(T)),
        row_bytes(strides.row * sizeof(T)) {}

  DEVICE T* operator[](Query at) const {
    return moved(first, at.head * head_bytes + at.row * row_bytes);
  }

  DEVICE static T* moved(T* pointer, long long bytes) { return (T*)((char*)pointer + bytes); }

  T* first;
  long long head_bytes, row_bytes;
};

struct Work {
  DEVICE Work(const AttentionArgs& args, const Schedule& schedule)
      : group(schedule.group),
        one_step(schedule.one_step),
        row_count(args.q_len * (PACK_HEADS ? group.value : 1)) {
    const int shift = schedule.section_shift;
    const unsigned flat_head = (gpu::block_z() << shift) + (gpu::block_x() & ((1u << shift) - 1));
    batch = schedule.heads.quotient(flat_head);
    first_head = (flat_head - batch * schedule.heads.value) * BLOCK_HEADS;
    last_head = (PACK_HEADS ? args.kv_heads : args.heads) - 1;
    first_row = ((gpu::grid_x() - 1 - gpu::block_x()) >> shift) * TILE_Q;

    seen = keys_seen_by_any(args, query(0).row, nearest_query(TILE_Q - 1).row);
    cover(seen);
    if (one_step) return;
    keys.begin += split() * schedule.split_keys;
    keys.end = keys.begin + lesser(keys.end - keys.begin, schedule.split_keys);
    seen = seen.within(keys);
  }

  // Sets the keys of the steps. With a mask they begin on a multiple of 16, for its wide reads.
  DEVICE void cover(KeyRange range) {
    constexpr int kAlignment = MASK == MASK_NONE ? 1 : 16;
    keys = range.empty() ? KeyRange{0, 0} : KeyRange{range.begin & -kAlignment, range.end};
  }

  DEVICE int split() const { return one_step ? 0 : gpu::block_y(); }
  DEVICE int splits() const { return one_step ? 1 : gpu::grid_y(); }

  // Of the block's heads. Where too few are left the last is done twice, with the same result.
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

  // Rows past the end stand in for the last, so that their reads stay in bounds.
  DEVICE Query nearest_query(int tile_row) const {
    return query(lesser(tile_row, row_count - first_row - 1));
  }

  // Of Q, the output or the mask.
  template <class T, class Strides>
  DEVICE Rows<T> query_rows(T* tensor, const Strides& strides, int which) const {
    return {tensor, strides, batch, query_head(which)};
  }

  DEVICE Rows<const Element> key_rows(const void* tensor, const RowStrides& strides,
                                      int which) const {
    return {static_cast<const Element*>(tensor), strides, batch, kv_head(which)};
  }

  DEVICE const MaskElement* mask_row(const AttentionArgs& args, int tile_row) const {
    const auto* mask = static_cast<const MaskElement*>(args.mask);
    return query_rows(mask, args.mask_strides, warp_head())[nearest_query(tile_row)];
  }

  Divisor group;
  bool one_step;
  int row_count, first_row;
  unsigned batch, first_head, last_head;
  KeyRange seen;  // the block's share of the keys that the band leaves to its rows
  KeyRange keys;  // those that the steps cover
};
