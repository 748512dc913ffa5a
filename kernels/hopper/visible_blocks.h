// Which of a tile's blocks of keys a mask leaves, by the summary of common/mask_blocks.h.
#pragma once

#include "common/mask_blocks.h"
#include "hopper/tile.h"

// The workspace has the counter of dense_schedule.h, then any copy of the mask, then the summary.
constexpr int kMaskBitsOffset = 1;
#define KEEPS_MASK_BITS (SKIP_BLOCKS && MASK == MASK_BOOL)
#if KEEPS_MASK_BITS
using KeptBits = MaskBits;
#else
using KeptBits = NoMaskBits;
#endif

struct VisibleBlock {
  int index;
  bool changes;  // whether the mask must be read
};

// Two bits for each of a tile's first kMapped blocks. All later blocks count as visible and masked.
class VisibleBlocks {
 public:
  // A whole warp calls this. It leaves in `tile.blocks` how many are visible, which is at least 1.
  DEVICE void find(const AttentionArgs& args, Tile& tile) {
    const MaskBlocks summary(args, KeptBits::end(args, kMaskBitsOffset), tile.batch, tile.head);
    mask_bits = KeptBits(args, kMaskBitsOffset, tile.batch, tile.head);
    int count = greater(tile.blocks - kMapped, 0), lowest = kMapped, highest = 0;
    int first_word = -kWarpSize;  // each lane keeps one of the summary's words, from this one on
    MaskWords words;
    NO_UNROLL for (int index = 0; index < lesser(tile.blocks, kMapped); index += kWarpSize) {
      const int start = tile.origin + index * kKeys;
      if (start + kWarpSize * kKeys > (first_word + kWarpSize) * kWordKeys) {
        first_word = start / kWordKeys;
        words =
            summary.words({tile.first_row, tile.first_row + kTileRows}, first_word + lane_index());
      }
      const int key = start + lane_index() * kKeys;
      const MaskWords own = cells_in(tile.keys.within({key, key + kKeys}), words, first_word);
      const unsigned visible = sm90a::ballot(own.visible);
      words_[index / kWarpSize] = {visible, sm90a::ballot(own.changes && tile.reads_mask)};
      if (!visible) continue;
      count += sm90a::count_bits(visible);
      lowest = lesser(lowest, index + gpu::lowest_bit(visible));
      highest = index + sm90a::highest_bit(visible);
    }
    last_ = tile.blocks > kMapped ? tile.blocks - 1 : highest;
    first = lesser(lowest, int(last_));
    tile.blocks = greater(count, 1);
  }

  // A tile that the mask hides wholly takes one block, which the mask must then hide.
  DEVICE VisibleBlock last() const {
    if (last_ >= kMapped) return {last_, true};
    const MaskWords word = words_[unsigned(last_) / kWarpSize];
    return {last_, bool((word.changes | ~word.visible) >> unsigned(last_) % kWarpSize & 1)};
  }

  // The nearest visible block before this one. There must be one.
  DEVICE VisibleBlock before(int index) const {
    if (index > kMapped) return {index - 1, true};
    unsigned number = unsigned(index - 1) / kWarpSize;
    MaskWords word = words_[number];
    word.visible &= (2u << unsigned(index - 1) % kWarpSize) - 1;
    while (!word.visible) word = words_[--number];
    const int bit = sm90a::highest_bit(word.visible);
    return {int(number) * kWarpSize + bit, bool(word.changes >> bit & 1)};
  }

  KeptBits mask_bits;
  int first;

 private:
  static constexpr int kMapped = 31 * kWarpSize;  // with 32, Shared could take another KB

  // The cells that hold any of these keys, which span two words at most.
  DEVICE static MaskWords cells_in(KeyRange keys, MaskWords words, int first_word) {
    MaskWords found{0, 0};
    UNROLL for (int i = 0; i < 2; ++i) {
      const int word = unsigned(keys.begin) / kWordKeys + i, lane = (word - first_word) % kWarpSize;
      const unsigned cells = MaskBlocks::cells_of(keys, word);
      found.add({gpu::shuffle(int(words.visible), lane) & cells,
                 gpu::shuffle(int(words.changes), lane) & cells});
    }
    return found;
  }

  int last_;
  MaskWords words_[kMapped / kWarpSize];  // here a bit is a block
};
