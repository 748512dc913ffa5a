// A consumer warpgroup's main loop. Every step starts this block's Q K^T and the previous block's
// P V together, and does the softmax while the second is still running.
#pragma once

#include "hopper/epilogue.h"
#include "hopper/products.h"

// With TAKE_TURNS the consumers start their products in a fixed order, so that one's softmax falls
// under the others' products. Each takes one turn for every block, whether it sees it or not.
class Turns {
 public:
  DEVICE explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) pass();
  }

  DEVICE void await() const {
    if (TAKE_TURNS) sm90a::wait_at(1 + consumer_, kThreads);
  }

  DEVICE void pass() const {
    if (TAKE_TURNS) sm90a::signal_at(consumer_ == kConsumers - 1 ? 1 : 2 + consumer_, kThreads);
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  const int consumer_;
};

class Consumer {
 public:
  DEVICE Consumer(const AttentionArgs& args, const sm90a::TensorMap& output_map, int index)
      : args_(args),
        output_map_(output_map),
        index_(index),
        turns_(index),
        qk_(index),
        pv_(index),
        softmax_(args) {}

  DEVICE void run() {
    bool chained = false;
    for (Share share(args_, 0, index_); !share.is_end();) {
      if (!chained) {
        skip_blocks(share.skipped_before);
        first_step(share);
      }
      NO_UNROLL while (share.block_key != share.final_key) step(share);
      const Share next(args_, share.turn + 1, index_);
      // All lanes agree already. The vote only shows the assembler that the warp cannot diverge.
      chained = CHAIN_TILES && gpu::warp_any((share.skipped_after | next.skipped_before) == 0);
      if (chained) {
        step_across(share, next);
      } else {
        last_step(share);
        skip_blocks(share.skipped_after);
      }
      share = next;
    }
    sm90a::wait_for_store_reads();
  }

 private:
  DEVICE void first_step(const Share& share) {
    Scores scores;
    qk_.take_queries(share.turn);
    MaskBlock mask = start_scores(share, scores, true);
    turns_.pass();
    clear_output();
    finish_scores<0>(share, mask, scores, true);
    softmax_.start(scores, share.tile());
    share.drop_weights(scores);
    pv_.take_probabilities(scores, units_.values);
  }

  DEVICE void step(Share& share) {
    Scores scores;
    share.next_block();
    MaskBlock mask = start_scores(share, scores, false);
    pv_.start(output_);
    turns_.pass();
    finish_scores<1>(share, mask, scores, false);
    const bool rose = softmax_.step(scores);
    share.drop_weights(scores);
    finish_values_after(scores);
    if (rose) softmax_.rescale(output_, exact_);
    pv_.take_probabilities(scores, units_.values);
    exact_.step(output_);
  }

  // The last step of one tile and the first of the next, overlapped as any other two.
  DEVICE void step_across(const Share& share, const Share& next) {
    Scores scores;
    const RowTotals totals = softmax_.totals();
    qk_.take_queries(next.turn);
    MaskBlock mask = start_scores(next, scores, true);
    pv_.start(output_);
    turns_.pass();
    finish_scores<1>(next, mask, scores, true);
    softmax_.start(scores, next.tile());
    next.drop_weights(scores);
    finish_values_after(scores);
    pv_.take_probabilities(scores, units_.values);
    finish_tile(share, totals);
    clear_output();
  }

  DEVICE void last_step(const Share& share) {
    pv_.start(output_);
    pv_.finish(output_);
    finish_tile(share, softmax_.totals());
  }

  DEVICE void skip_blocks(int count) {
    NO_UNROLL for (int i = 0; i < count; ++i) {
      qk_.await_keys();
      qk_.release_keys();
      turns_.await();
      turns_.pass();
      pv_.await_values();
      pv_.release_values();
    }
  }

  DEVICE MaskBlock start_scores(const Share& share, Scores& scores, bool first) {
    const MaskBlock mask = share.mask_block(args_, first);
    units_ = BlockUnits(args_, share.tile(), share.block_key);
    qk_.await_keys();
    turns_.await();
    qk_.start(scores, share.turn);
    return mask;
  }

  template <int kLaterProducts>
  DEVICE void finish_scores(const Share& share, MaskBlock& mask, Scores& scores, bool first) {
    mask.prepare();
    qk_.finish<kLaterProducts>(scores, units_.keys);
    qk_.after_product(share.turn, first, share.block_key == share.final_key);
    share.score(args_, mask, scores);
  }

  // Waits for P V, but only after the softmax. The assembler moves a wgmma wait up as far as the
  // nearest branch, which would put it ahead of most exponentials and lose the overlap. The softmax
  // ends in a branch. After dropout, a second wait for values that have long arrived supplies one.
  DEVICE void finish_values_after(Scores& scores) {
    sm90a::pin(scores);
    if (WITH_DROPOUT) pv_.await_values();
    pv_.finish(output_);
  }

  DEVICE void finish_tile(const Share& share, const RowTotals& totals) {
    exact_.finish(output_);
    Epilogue(args_, share, index_, output_).write(output_map_, totals);
    gpu::sync_warp();
    shared().tile_ring.release(share.turn);
  }

  DEVICE void clear_output() {
    UNROLL for (int i = 0; i < OUTPUT_COLUMNS / 2; ++i) output_[i] = 0;
    exact_.start();
  }

  const AttentionArgs& args_;
  const sm90a::TensorMap& output_map_;
  const int index_;
  const Turns turns_;
  ScoreProduct qk_;
  ValueProduct pv_;
  Softmax softmax_;
  ExactSum exact_;
  Output output_;
  BlockUnits units_;  // of the block whose scores are being formed
};
