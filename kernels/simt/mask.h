// From products to scores: the scale, the cap, the mask tensor and the band.
#pragma once

#include "simt/tile.h"

class Mask {
 public:
  // What differs between rows waits in shared memory, where it costs no registers. The pipeline's
  // first barrier publishes it.
  DEVICE Mask(const AttentionArgs& args, const Tile& tile, Shared& shared)
      : args_(args), rows_(shared.masks), seen_by_all_(tile.keys_seen_by_all_rows(args)) {
    NO_UNROLL for (int index = gpu::thread_index(); index < TILE_Q; index += NTHREADS) {
      const Tile::Row row = tile.row(index);
      shared.masks[index] = {keys_seen_by(args, row.position),
                             mask_row(args, tile.batch, row.head, row.position)};
    }
  }

  DEVICE void apply(Scores& scores, int first_key) const {
    scale(scores);
    if constexpr (MASK != MASK_NONE) {
      if (mask_is_aligned(args_, sizeof(Run)) && first_key + NBATCH_FA <= args_.kv_len)
        add_runs(scores, first_key);
      else
        add_elements(scores, first_key);
    }
    if (!seen_by_all_.covers({first_key, first_key + NBATCH_FA})) hide_unseen(scores, first_key);
  }

 private:
  using Run = Vector<MaskElement, kKeyRun>;

  DEVICE void scale(Scores& scores) const {
    const float factor = SOFTCAP ? args_.scale / args_.softcap : args_.scale;
    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int j = 0; j < kKeys; ++j) {
        scores[i][j] *= factor;
        if constexpr (SOFTCAP) scores[i][j] = args_.softcap * gpu::tanh(scores[i][j]);
      }
    }
  }

  DEVICE void add_runs(Scores& scores, int first_key) const {
    UNROLL for (int i = 0; i < kRows; ++i) {
      const MaskElement* elements = rows_[row_of(i)].elements + first_key;
      UNROLL for (int j = 0; j < kKeys; j += kKeyRun) {
        const Run run = *reinterpret_cast<const Run*>(elements + key_of(j));
        UNROLL for (int k = 0; k < kKeyRun; ++k) scores[i][j + k] += mask_bias(run.at[k]);
      }
    }
  }

  DEVICE void add_elements(Scores& scores, int first_key) const {
    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int j = 0; j < kKeys; ++j) {
        const int key = lesser(first_key + key_of(j), args_.kv_len - 1);
        scores[i][j] += mask_bias_at(args_, rows_[row_of(i)].elements, key);
      }
    }
  }

  DEVICE void hide_unseen(Scores& scores, int first_key) const {
    UNROLL for (int i = 0; i < kRows; ++i) {
      const KeyRange seen = rows_[row_of(i)].seen;
      UNROLL for (int j = 0; j < kKeys; ++j) {
        if (!seen.holds(first_key + key_of(j))) scores[i][j] = minus_infinity();
      }
    }
  }

  const AttentionArgs& args_;
  const RowMask* rows_;
  KeyRange seen_by_all_;
};
