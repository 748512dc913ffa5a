// A thread's share of a block of a bias, in the layout of its scores.
#pragma once

#include "hopper/mask_rows.h"

class MaskBlock : MaskRows {
 public:
  // Make this before Q K^T starts. The `first` of a tile is staged now, and any other was before.
  DEVICE MaskBlock(const MaskRows& rows, bool first, const KeptBits& = {}) : MaskRows(rows) {
    if (first) stage();
  }

  // The next block is staged as soon as this one is applied. Q K^T alone is too short to hide the
  // copy's latency.
  DEVICE static void stage_ahead(const MaskRows& next) {
    gpu::sync_warp();
    MaskBlock(next, true);
  }

  // Call this while Q K^T runs.
  DEVICE void prepare() const {
    if (is_staged()) gpu::wait_for_copies<0>();
  }

  // The scores are multiplied by `factor` first, which costs nothing beside the addition.
  DEVICE void apply(Scores& scores, float factor = 1) const {
    if (!wanted_) {
      UNROLL for (float& score : scores) score *= factor;
    } else if (is_staged()) {
      gpu::sync_warp();
      is_in_chunks() ? apply_chunks(scores, factor) : apply_shifted(scores, factor);
    } else if (!STAGES_MASK && mask_is_aligned(args_, sizeof(Pair)) && is_whole()) {
      apply_pairs(scores, factor);
    } else {
      apply_one_by_one(scores, factor);
    }
  }

 private:
  using Pair = Vector<MaskElement, 2>;

  // Copies pass L1 by, so those of a padding mask would all queue for the same lines of L2.
  DEVICE bool is_staged() const {
    return STAGES_MASK && wanted_ && args_.mask_strides.key == 1 && !is_padding_mask(args_);
  }

  DEVICE void stage() const {
    if (is_staged()) is_in_chunks() ? stage_chunks() : stage_shifted();
  }

  // How many elements into an aligned chunk a row begins. Blocks begin whole chunks after that.
  DEVICE int shift(int half) const {
    return reinterpret_cast<unsigned long long>(row(half)) % 16 / sizeof(MaskElement);
  }

  // Rows of any length are copied as the aligned chunks that hold them, which are one more.
  DEVICE void stage_shifted() const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const MaskElement* source = row(half);
      Words<4>* target = staged_row(lane_row(half));
      const int first = key_ - shift(half);
      UNROLL for (int round = 0; round < ceil_div(kMaskChunks + 1, 4); ++round) {
        const int number = chunk_number(round, kMaskChunks + 1), key = first + number * kChunkKeys;
        const int count = clamped(args_.kv_len - key, 0, kChunkKeys);
        sm90a::copy_bytes_async(target + number, source + (count ? key : first),
                                count * sizeof(MaskElement));
      }
    }
    gpu::commit_copies();
  }

  DEVICE static void apply_chunks(Scores& scores, float factor) {
    const Words<4>* chunks = staged_row(lane_index() % 16) + lane_index() / 16;
    UNROLL for (int first = 0; first < kKeys / 2; first += 8) {
      const Words<4> biases = gpu::load_matrices(chunks + first / 4);
      UNROLL for (int i = 0; i < 8; ++i) {
        scores[first + i] = gpu::fma(scores[first + i], factor, unpack<Element>(biases.at, i));
      }
    }
  }

  DEVICE void apply_shifted(Scores& scores, float factor) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto* biases = reinterpret_cast<const MaskElement*>(staged_row(lane_row(half))) +
                           shift(half) + lane_column();
      UNROLL for (int i = 0; i < kKeys / 2; ++i) {
        if (half_of(i) != half) continue;
        scores[i] = gpu::fma(scores[i], factor, mask_bias(biases[column_of(i)]));
      }
    }
  }

  DEVICE void apply_pairs(Scores& scores, float factor) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const MaskElement* biases = row(half) + key_ + lane_column();
      UNROLL for (int i = 2 * half; i < kKeys / 2; i += 4) {
        const Pair pair = *reinterpret_cast<const Pair*>(biases + column_of(i));
        scores[i] = gpu::fma(scores[i], factor, mask_bias(pair.at[0]));
        scores[i + 1] = gpu::fma(scores[i + 1], factor, mask_bias(pair.at[1]));
      }
    }
  }
};
