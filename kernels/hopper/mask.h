// From products to scores: the cap, the mask tensor, and the band's edges.
#pragma once

#include "common/dropout.h"
#include "hopper/scheduler.h"

// Whether the scores reach the softmax already scaled. Otherwise it scales them in its exponent.
constexpr bool kScaledScores = !Scoring::kDefersScale;

// One consumer's 64 rows of a tile, and the blocks of keys that they see. Blocks are taken from the
// last to the first.
class Share {
 public:
  DEVICE Share(const AttentionArgs& args, unsigned turn, int consumer)
      : Share(args, await_tile(turn), turn, consumer) {}

  DEVICE Share(const AttentionArgs& args, const Tile& tile, unsigned turn, int consumer)
      : turn(turn), dropout_(args) {
    const int row = tile.first_row + cluster_rank() * kBlockRows + consumer * kConsumerRows;
    const KeyRange keys = keys_of_rows(tile.sequence(args), row, kConsumerRows).within(tile.keys);
    // Rows that see nothing still take one block, which gives them their zeros.
    const int first = keys.empty() ? 0 : unsigned(keys.begin - tile.origin) / kKeys;
    const int last = keys.empty() ? 0 : unsigned(keys.end - 1 - tile.origin) / kKeys;
    const int last_row = lesser(row + kConsumerRows, tile.sequence(args).q_len) - 1;
    const KeyRange seen_by_all =
        tile.sequence(args).keys_seen_by_all(row, last_row).within(tile.keys);

    warp_row = row + uniform(warp_index() % 4) * kWarpRows;
    skipped_before = uniform(tile.blocks - 1 - last);
    skipped_after = uniform(first);
    block_key = uniform(tile.origin + last * kKeys);
    final_key = uniform(tile.origin + first * kKeys);
    seen_by_all_ = {uniform(seen_by_all.begin), uniform(seen_by_all.end)};
    UNROLL for (int half = 0; half < 2; ++half) {
      row_words_[half] = dropout_.of_row(tile.batch, tile.head, warp_row + lane_row(half));
    }
  }

  DEVICE const Tile& tile() const { return shared().tiles[turn % kTileStages]; }
  DEVICE Sequence sequence(const AttentionArgs& args) const { return tile().sequence(args); }
  DEVICE bool is_end() const { return skipped_before < 0; }

  // Turns the current block's products into scores, which may still lack Scoring::deferred_scale.
  DEVICE void mask(const AttentionArgs& args, Scores& scores) const {
    const Scoring scoring(args);
    UNROLL for (int i = 0; i < kKeys / 2; ++i) scores[i] = scoring.deferred_score(scores[i]);
    if (MASK != MASK_NONE && tile().reads_mask) apply_mask_tensor(args, scores);
    if (block_key + kKeys > seen_by_all_.end) {
      hide(args, scores, [](int column, KeyRange seen) { return column >= seen.end; });
    }
    if (block_key < seen_by_all_.begin) {
      hide(args, scores, [](int column, KeyRange seen) { return column < seen.begin; });
    }
  }

  // The lanes of a warp hash the block's keys between them, and hand the words round.
  DEVICE void drop_weights(Scores& weights) const {
    if constexpr (!WITH_DROPOUT) return;
    UNROLL for (int i = 0; i < kKeys / 2; ++i) {
      if (half_of(i) != 0) continue;
      const int column = column_of(i), first = column / kWarpSize * kWarpSize;
      const int hashed = dropout_.of_key(unsigned(block_key + first + lane_index()));
      const unsigned key_word = gpu::shuffle(hashed, column - first + lane_column());
      weights[i] = dropout_.apply(weights[i], row_words_[0], key_word);
      weights[i + 2] = dropout_.apply(weights[i + 2], row_words_[1], key_word);
    }
  }

  unsigned turn;                      // the tile's number in the tile ring
  int warp_row;                       // the first of this warp's 16 rows
  int skipped_before, skipped_after;  // how many of the tile's blocks these rows do not see
  int block_key, final_key;           // the first key of the current and of the final block

 private:
  template <class IsHidden>
  DEVICE void hide(const AttentionArgs& args, Scores& scores, IsHidden is_hidden) const {
    const int lane_key = block_key + lane_column();
    UNROLL for (int half = 0; half < 2; ++half) {
      const KeyRange keys =
          sequence(args).keys_seen_by(warp_row + lane_row(half)).within(tile().keys);
      const KeyRange seen{keys.begin - lane_key, keys.end - lane_key};
      UNROLL for (int i = 0; i < kKeys / 2; ++i) {
        if (half_of(i) == half && is_hidden(column_of(i), seen)) scores[i] = minus_infinity();
      }
    }
  }

  DEVICE void apply_mask_tensor(const AttentionArgs& args, Scores& scores) const {
    using Pair = Vector<MaskElement, 2>;
    const bool in_pairs =
        mask_is_aligned(args, sizeof(Pair)) && block_key + kKeys <= sequence(args).kv_len;
    const int lane_key = block_key + lane_column();
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = greater(lesser(warp_row + lane_row(half), sequence(args).q_len - 1), 0);
      const MaskElement* elements = mask_row(args, sequence(args), tile().head, row);
      if (in_pairs) {
        UNROLL for (int i = 2 * half; i < kKeys / 2; i += 4) {
          const Pair pair = *reinterpret_cast<const Pair*>(elements + lane_key + column_of(i));
          scores[i] = Scoring::masked(scores[i], mask_bias(pair.at[0]));
          scores[i + 1] = Scoring::masked(scores[i + 1], mask_bias(pair.at[1]));
        }
      } else {
        UNROLL for (int i = 0; i < kKeys / 2; ++i) {
          const int key = lesser(lane_key + column_of(i), sequence(args).kv_len - 1);
          if (half_of(i) != half) continue;
          scores[i] = Scoring::masked(scores[i], mask_bias_at(args, elements, key));
        }
      }
    }
  }

  KeyRange seen_by_all_;  // the keys that every row sees
  Dropout dropout_;
  unsigned row_words_[2];
};
