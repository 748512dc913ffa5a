// Where a block's steps start. With a summary of the mask each starts at the next visible cell, so
// hidden keys are never copied, and a step in which the mask changes nothing does not read it.
#pragma once

#include "common/mask_blocks.h"
#include "mma/scheduler.h"

constexpr bool kSkipsBlocks = MASK_BLOCKS && MASK != MASK_NONE;

// Each lane keeps one word of the summary of the tile's rows. Whole warps call these together.
class Steps {
 public:
  DEVICE Steps(const AttentionArgs& args, const Schedule& schedule, const Work& work)
      : args_(args), work_(work), summary_(schedule.summary) {}

  DEVICE bool skips() const { return kSkipsBlocks && work_.skips; }

  // Whether the mask hides any of the tile's cells, or leaves any unchanged.
  DEVICE bool finds_structure() {
    bool found = false;
    NO_UNROLL for (int key = work_.keys.begin; key < work_.keys.end; key = held_end()) {
      hold_words_from(unsigned(key) / kWordKeys);
      found |= (MaskBlocks::cells_of(work_.keys, word()) & ~(words_.visible & words_.changes)) != 0;
    }
    return gpu::warp_any(found);
  }

  // The first step from `key` on, or a key past the end. `key` must not fall between calls.
  DEVICE int from(int key) {
    if (!skips() || key < visible_end_) return key;
    while (key < work_.keys.end) {
      if (key + NBATCH_FA > held_end()) hold_words_from(unsigned(key) / kWordKeys);
      key = first_cell(words_.visible, key);
      if (key + NBATCH_FA > held_end()) continue;
      visible_end_ = lesser(first_cell(~words_.visible, key), held_end() - NBATCH_FA + 1);
      break;
    }
    return key;
  }

  // Of the step that `from` has just given.
  DEVICE bool is_masked(int key) {
    if (!skips()) return MASK != MASK_NONE;
    if (key >= alike_end_) {
      const int last_plain = first_cell(words_.changes, key) - NBATCH_FA;
      is_masked_ = key > last_plain;
      alike_end_ = is_masked_ ? first_cell(~words_.changes, key) : last_plain + 1;
    }
    return is_masked_;
  }

 private:
  // The first key of the first of these cells from `key` on, or the end of the words.
  DEVICE int first_cell(unsigned cells, int key) const {
    cells &= MaskBlocks::cells_of({key, held_end()}, word());
    const int own = cells ? word() * kWordKeys + gpu::lowest_bit(cells) * kCellKeys : held_end();
    return gpu::uniform(-gpu::warp_max(-own));
  }

  DEVICE int word() const { return first_word_ + lane_index(); }
  DEVICE int held_end() const { return (first_word_ + kWarpSize) * kWordKeys; }

  DEVICE void hold_words_from(int first_word) {
    first_word_ = first_word;
    const RowRange rows{int(work_.query(0).row), int(work_.nearest_query(TILE_Q - 1).row) + 1};
    const int heads = PACK_HEADS && args_.mask_strides.head ? work_.group.value : 1;
    words_ = {0, 0};
    NO_UNROLL for (int head = 0; head < heads; ++head) {
      words_.add(
          MaskBlocks(args_, summary_, work_.batch, work_.query_head(0) + head).words(rows, word()));
    }
  }

  const AttentionArgs& args_;
  const Work& work_;
  int summary_;
  int first_word_ = -kWarpSize;
  MaskWords words_{0, 0};
  // The last answers hold for steps that start before these keys, so most steps only compare.
  int visible_end_ = 0, alike_end_ = 0;
  bool is_masked_ = false;
};
