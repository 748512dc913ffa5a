// Where a thread finds its two rows of a block of the mask tensor, in memory and staged.
//
// An aligned mask is read in chunks of 16 bytes, which the four lanes of a row share out. With
// STAGED_MASK a warp copies its rows into shared memory ahead of their use, which hides their
// latency and takes no registers.
#pragma once

#include "common/mask.h"
#include "hopper/layout.h"

class MaskRows {
 public:
  DEVICE MaskRows(const AttentionArgs& args, const Tile& tile, int warp_row, int key, bool wanted)
      : args_(args), tile_(tile), warp_row_(warp_row), key_(key), wanted_(wanted) {}

 protected:
  static constexpr int kChunkKeys = 16 / sizeof(MaskElement), kRounds = ceil_div(kMaskChunks, 4);

  DEVICE bool is_whole() const { return key_ + kKeys <= args_.kv_len; }
  DEVICE bool is_in_chunks() const {
    return mask_is_aligned(args_, 16) && (is_whole() || args_.kv_len % kChunkKeys == 0);
  }

  // The last row stands in for those that do not exist.
  DEVICE const MaskElement* row(int half) const {
    const unsigned row = lesser(unsigned(warp_row_ + lane_row(half)), args_.q_len - 1u);
    return static_cast<const MaskElement*>(args_.mask) + tile_.mask_start +
           row * args_.mask_strides.row;
  }

  DEVICE static int chunk_number(int round, int chunks = kMaskChunks) {
    const int number = 4 * round + lane_index() % 4;
    return 4 * round + 3 < chunks ? number : lesser(number, chunks - 1);
  }

  // A row's last chunk stands in for those past its end, whose keys are hidden anyway.
  DEVICE const Words<4>* chunk(const MaskElement* row, int round) const {
    const unsigned key = lesser(key_ + chunk_number(round) * kChunkKeys, args_.kv_len - kChunkKeys);
    return reinterpret_cast<const Words<4>*>(row + key);
  }

  DEVICE static Words<4>* staged_row(int row) {
#if STAGES_MASK
    return shared().masks[consumer_warp()][row];
#else
    return nullptr;
#endif
  }

  DEVICE void stage_chunks() const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const MaskElement* source = row(half);
      Words<4>* target = staged_row(lane_row(half));
      UNROLL for (int round = 0; round < kRounds; ++round) {
        gpu::copy_async(target + chunk_number(round), chunk(source, round), true);
      }
    }
    gpu::commit_copies();
  }

  // This suits any strides, and is slow: each read of a warp touches eight rows.
  DEVICE void apply_one_by_one(Scores& scores, float factor) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const MaskElement* elements = row(half);
      UNROLL for (int i = 0; i < kKeys / 2; ++i) {
        const int key = lesser(key_ + lane_column() + column_of(i), args_.kv_len - 1);
        if (half_of(i) != half) continue;
        scores[i] = Scoring::masked(scores[i] * factor, mask_bias_at(args_, elements, key));
      }
    }
  }

  const AttentionArgs& args_;
  const Tile& tile_;
  const int warp_row_, key_;
  const bool wanted_;
};
