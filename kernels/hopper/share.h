// A consumer's share of a tile, and how its products become scores.
#pragma once

#include "common/dropout.h"
#include "hopper/layout.h"
#if MASK == MASK_BOOL
#include "hopper/boolean_block.h"
#else
#include "hopper/bias_block.h"
#endif

// One consumer's 64 rows of a tile, and the blocks of keys that they see. Blocks are taken from the
// last to the first.
class Share {
 public:
  DEVICE Share(const AttentionArgs& args, unsigned turn, int consumer)
      : Share(args, await_tile(turn), turn, consumer) {}

  DEVICE Share(const AttentionArgs& args, const Tile& tile, unsigned turn, int consumer)
      : turn(turn), dropout_(args) {
    const int row = tile.first_row + cluster_rank() * kBlockRows + first_row_of(consumer);
    const int last_row = lesser(row + kConsumerRows, tile.row_count(args)) - 1;
    const KeyRange seen_by_all =
        tile.sequence(args)
            .keys_seen_by_all(tile.query(row).row, tile.query(last_row).row)
            .within(tile.keys);
    warp_row = row + uniform(warp_index() % 4) * kWarpRows;
    seen_by_all_ = {uniform(seen_by_all.begin), uniform(seen_by_all.end)};
    choose_blocks(tile, tile.keys_of_rows(args, row, kConsumerRows).within(tile.keys));
    UNROLL for (int half = 0; half < 2; ++half) {
      row_words_[half] = dropout_.of_row(tile.batch, query(half).head, query(half).row);
    }
  }

  DEVICE const Tile& tile() const { return shared().tiles[turn % kTileStages]; }
  DEVICE Sequence sequence(const AttentionArgs& args) const { return tile().sequence(args); }
  DEVICE Query query(int half) const { return tile().query(warp_row + lane_row(half)); }
  DEVICE bool is_end() const { return skipped_before < 0; }

  DEVICE void next_block() {
#if SKIP_BLOCKS
    move_to(visible().before(block_.index));
#else
    block_key -= kKeys;
#endif
  }

  DEVICE MaskBlock mask_block(const AttentionArgs& args, bool first) const {
#if SKIP_BLOCKS
    return {mask_rows(args), first, visible().mask_bits};
#else
    return {mask_rows(args), first};
#endif
  }

  // Turns the current block's products into scores, which may still lack Scoring::deferred_scale.
  DEVICE void score(const AttentionArgs& args, const MaskBlock& mask, Scores& scores) const {
    const Scoring scoring(args, tile().descales);
#if (MASK == MASK_BIAS || MASK == MASK_BIAS_FP32) && !SOFTCAP && !WITH_ALIBI
    mask.apply(scores, scoring.factor());
#else
    UNROLL for (int i = 0; i < kKeys / 2; ++i) scores[i] = scoring.deferred_score(scores[i]);
    if (WITH_ALIBI) slope(args, scores);
    mask.apply(scores);
#endif
#if STAGES_MASK && MASK == MASK_BIAS
    if (Share next = *this; block_key != final_key) {
      next.next_block();
      MaskBlock::stage_ahead(next.mask_rows(args));
    }
#endif
    if (seen_by_all_.covers({block_key, block_key + kKeys})) return;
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
  DEVICE MaskRows mask_rows(const AttentionArgs& args) const {
#if SKIP_BLOCKS
    return {args, tile(), warp_row, block_key, block_.changes};
#else
    return {args, tile(), warp_row, block_key, MASK != MASK_NONE && tile().reads_mask};
#endif
  }

#if SKIP_BLOCKS
  DEVICE const VisibleBlocks& visible() const { return shared().visible[turn % kTileStages]; }

  DEVICE void move_to(VisibleBlock block) {
    block_ = {uniform(block.index), block.changes};
    block_key = uniform(tile().origin) + block_.index * kKeys;
  }

  // Every consumer takes all the blocks that the mask leaves to the tile.
  DEVICE void choose_blocks(const Tile& tile, KeyRange) {
    skipped_before = uniform(tile.blocks == 0 ? -1 : 0), skipped_after = 0;
    move_to(tile.blocks == 0 ? VisibleBlock{} : visible().last());  // the end has no summary
    final_key = uniform(tile.origin + visible().first * kKeys);
  }

  VisibleBlock block_;
#else
  // Rows that see nothing still take one block, which gives them their zeros.
  DEVICE void choose_blocks(const Tile& tile, KeyRange keys) {
    const int first = keys.empty() ? 0 : unsigned(keys.begin - tile.origin) / kKeys;
    const int last = keys.empty() ? 0 : unsigned(keys.end - 1 - tile.origin) / kKeys;
    skipped_before = uniform(tile.blocks - 1 - last);
    skipped_after = uniform(first);
    block_key = uniform(tile.origin + last * kKeys);
    final_key = uniform(tile.origin + first * kKeys);
  }
#endif

  DEVICE void slope(const AttentionArgs& args, Scores& scores) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float slope = alibi_slope(args, tile().batch, query(half).head);
      const float offset = block_key + lane_column() - sequence(args).diagonal_key(query(half).row);
      UNROLL for (int i = 0; i < kKeys / 2; ++i) {
        if (half_of(i) == half)
          scores[i] = Scoring::sloped(scores[i], slope, offset + column_of(i));
      }
    }
  }

  template <class IsHidden>
  DEVICE void hide(const AttentionArgs& args, Scores& scores, IsHidden is_hidden) const {
    const int lane_key = block_key + lane_column();
    UNROLL for (int half = 0; half < 2; ++half) {
      const KeyRange keys = sequence(args).keys_seen_by(query(half).row).within(tile().keys);
      const KeyRange seen{keys.begin - lane_key, keys.end - lane_key};
      UNROLL for (int i = 0; i < kKeys / 2; ++i) {
        if (half_of(i) == half && is_hidden(column_of(i), seen)) scores[i] = minus_infinity();
      }
    }
  }

  KeyRange seen_by_all_;  // the keys that every row sees
  Dropout dropout_;
  unsigned row_words_[2];
};
