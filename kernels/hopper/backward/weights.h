// From products to weights and to the scores' gradients, for a consumer's keys and a step's rows.
#pragma once

#include "hopper/backward/products.h"

struct Step {
  int head, first_row;
  unsigned turn;  // counts this thread block's steps, over all its tiles
};

class Weights {
 public:
  DEVICE Weights(const BackwardArgs& args, const Tile& tile, int first_key)
      : args_(args),
        tile_(tile),
        warp_key_(first_key + uniform(warp_index() % 4) * kWarpRows),
        plain_steps_(plain_steps()),
        dropout_(args) {
    UNROLL for (int half = 0; half < 2; ++half) {
      key_words_[half] = dropout_.of_key(unsigned(warp_key_ + lane_row(half)));
    }
  }

  DEVICE int warp_key() const { return warp_key_; }

  // Turns K Q^T into P^T, in place. Under a cap it calls take_slope(i, slope) for each score.
  template <class TakeSlope>
  DEVICE void from_products(const Step& step, Scores& scores, TakeSlope take_slope) const {
    const Scoring scoring(args_);
    UNROLL for (int i = 0; i < kStepRows / 2; ++i) {
      scores[i] = scoring.deferred_score(scores[i]);
      if constexpr (SOFTCAP) {
        const float tanh = scores[i] * gpu::reciprocal(args_.softcap);
        take_slope(i, 1 - tanh * tanh);
      }
    }
    if constexpr (WITH_ALIBI) apply_slope(step, scores);
    if constexpr (MASK != MASK_NONE) apply_mask_tensor(step, scores);
    UNROLL for (int i = 0; i < kStepRows / 2; ++i) {
      const RowTerms terms{term(step, i, StepTerms::kOffset), term(step, i, StepTerms::kLostBits)};
      scores[i] = terms.weight(scores[i], scoring);
    }
    // The assembler moves a wgmma wait up as far as the nearest branch. This one keeps the wait for
    // V dO^T behind the exponentials.
    sm90a::pin(scores);
    if (!plain_steps_.holds(step.first_row)) hide_outside_band(step, scores);
  }

  // The weights that dropout keeps, still without its gain.
  DEVICE PackedScores kept(const Step& step, const Scores& weights) const {
    if constexpr (!WITH_DROPOUT) return PackedScores(weights);  // a copy costs registers
    Scores some;
    UNROLL for (int i = 0; i < kStepRows / 2; ++i) some[i] = if_kept(step, i, weights[i]);
    return PackedScores(some);
  }

  // From an element of V dO^T, its weight's gradient less the row's mean one. dS is this times P.
  DEVICE float centred(const Step& step, int i, float product) const {
    return Dropout::gain(args_) * if_kept(step, i, product) - term(step, i, StepTerms::kDelta);
  }

 private:
  DEVICE Sequence sequence() const { return tile_.sequence(args_); }

  // That of an accumulator's row. Two adjacent rows share each read.
  DEVICE static float term(const Step& step, int accumulator, StepTerms::Term wanted) {
    const float* row = shared().terms[step.turn % NSTAGES].of[wanted] + lane_column();
    return reinterpret_cast<const Vector<float, 2>*>(row + accumulator / 4 * 8)
        ->at[accumulator % 2];
  }

  DEVICE float if_kept(const Step& step, int i, float value) const {
    const unsigned row_word = gpu::to_bits(term(step, i, StepTerms::kDropoutWord));
    return dropout_.apply(value, row_word, key_words_[half_of(i)]);
  }

  // The first rows of the steps in which all rows see all of this warp's keys. Rows past the end
  // need no test, since their terms give every key the weight 0.
  DEVICE RowRange plain_steps() const {
    const int last_key = warp_key_ + kWarpRows - 1;
    const RowRange rows = sequence().rows_seeing_all(warp_key_, last_key);
    const int end = rows.end == sequence().q_len ? rows.end : rows.end - kStepRows + 1;
    return {uniform(rows.begin), uniform(last_key < sequence().kv_len ? end : 0)};
  }

  DEVICE void hide_outside_band(const Step& step, Scores& weights) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int key = warp_key_ + lane_row(half);
      const RowRange rows = sequence().rows_seeing_any(key, key);
      const unsigned count = key < sequence().kv_len ? greater(rows.count(), 0) : 0;
      const int from_begin = step.first_row + lane_column() - rows.begin;
      UNROLL for (int i = 0; i < kStepRows / 2; ++i) {
        if (half_of(i) == half && unsigned(from_begin + column_of(i)) >= count) weights[i] = 0;
      }
    }
  }

  DEVICE void apply_slope(const Step& step, Scores& scores) const {
    const float slope = term(step, 0, StepTerms::kSlope);
    const int diagonal = sequence().diagonal_key(step.first_row + lane_column());
    const float first = warp_key_ + lane_row(0) - diagonal;
    UNROLL for (int i = 0; i < kStepRows / 2; ++i) {
      scores[i] = Scoring::sloped(scores[i], slope, first + (8 * half_of(i) - column_of(i)));
    }
  }

  DEVICE void apply_mask_tensor(const Step& step, Scores& scores) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int key = lesser(warp_key_ + lane_row(half), sequence().kv_len - 1);
      const MaskElement* column =
          mask_row(args_, sequence(), step.head, 0) + key * args_.mask_strides.key;
      if (is_padding_mask(args_)) {
        const float bias = mask_bias(*column);
        add_biases(scores, half, [&](int) { return bias; });
      } else {
        add_biases(scores, half, [&](int offset) {
          const unsigned row =
              lesser(step.first_row + lane_column() + offset, sequence().q_len - 1);
          return mask_bias(column[row * args_.mask_strides.row]);
        });
      }
    }
  }

  template <class BiasOf>
  DEVICE static void add_biases(Scores& scores, int half, BiasOf bias_of) {
    UNROLL for (int i = 0; i < kStepRows / 2; ++i) {
      if (half_of(i) == half) scores[i] = Scoring::masked(scores[i], bias_of(column_of(i)));
    }
  }

  const BackwardArgs& args_;
  const Tile& tile_;
  const int warp_key_;
  const RowRange plain_steps_;
  const Dropout dropout_;
  unsigned key_words_[2];
};

#if SPLIT_ROLES
// Passes a step's weights to the other consumer, whose threads have the same scores.
DEVICE void hand_over(const Step& step, const Scores& weights) {
  sm90a::Barrier& written = shared().weight_ring.claim(step.turn);
  Slice& slice = shared().weights[warp_index() % 4];
  UNROLL for (int i = 0; i < kStepRows / 8; ++i) {
    store_floats<4>(slice.quads[i][lane_index()].at, weights + 4 * i);
  }
  gpu::sync_warp();
  written.arrive_as_warp();
}

DEVICE void take_over(const Step& step, Scores& weights) {
  shared().weight_ring.await(step.turn);
  const Slice& slice = shared().weights[warp_index() % 4];
  UNROLL for (int i = 0; i < kStepRows / 8; ++i) {
    load_floats<4>(weights + 4 * i, slice.quads[i][lane_index()].at);
  }
  gpu::sync_warp();
  shared().weight_ring.release(step.turn);
}
#endif
