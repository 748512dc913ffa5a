// The online softmax. A row's weights are exp(scale * (score - reference)).
#pragma once

#include "common/merge.h"
#include "mma/products.h"

class Softmax {
 public:
  DEVICE Softmax(float scale, bool one_step)
      : scale_(scale), rate_(scale * kLog2E), one_step_(one_step) {
    UNROLL for (int i = 0; i < kRows; ++i) reference_[i] = minus_infinity(), sum_[i] = 0;
  }

  // Turns scores into weights, in place. The reference need not be the maximum, only near it. So
  // most steps leave it alone, and with it the output, and need no shuffle.
  DEVICE void step(Scores& scores, Output& output) {
    float top[kRows], offset[kRows];
    bool unsettled = false;
    UNROLL for (int i = 0; i < kRows; ++i) {
      top[i] = scores(i, 0);
      UNROLL for (int j = 1; j < Scores::kColumns; ++j) top[i] = gpu::max(top[i], scores(i, j));
      offset[i] = finite(reference_[i]) * rate_;
      unsettled |= (top[i] - reference_[i]) * rate_ > kSlack || is_large(offset[i]);
    }
    if (one_step_ || gpu::warp_any(unsettled)) {
      bool large = false;
      UNROLL for (int i = 0; i < kRows; ++i) {
        raise_reference(i, row_max(top[i]), output);
        offset[i] = finite(reference_[i]) * rate_;
        large |= is_large(offset[i]);
      }
      if (gpu::warp_any(large)) subtract_first(scores, offset);
    }
    exponentiate(scores, offset);
  }

  // The reference and the sum of the lane's row i. The whole warp must call this together.
  DEVICE Partials::Weight total(int i) const { return {reference_[i] * scale_, row_sum(sum_[i])}; }

 private:
  static constexpr float kSlack = 8;  // weights up to 2^8 are safe in fp16

  // A row that has seen no key has only scores of -inf, which weigh 0 against any finite reference.
  DEVICE static float finite(float reference) {
    return reference == minus_infinity() ? 0.0f : reference;
  }

  // One FMA scales a score and takes the offset away. A large offset, as under a bias at the type's
  // lowest value, would round too coarsely for that or overflow.
  DEVICE static bool is_large(float offset) { return gpu::abs(offset) > 256; }

  DEVICE void subtract_first(Scores& scores, float* offset) const {
    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int j = 0; j < Scores::kColumns; ++j) scores(i, j) -= finite(reference_[i]);
      offset[i] = 0;
    }
  }

  DEVICE void raise_reference(int i, float top, Output& output) {
    const float old = reference_[i];
    reference_[i] = one_step_ ? top : gpu::max(top, old);
    if (one_step_) return;  // there is nothing to shrink
    const float shrink = gpu::exp2((old - finite(reference_[i])) * rate_);
    sum_[i] *= shrink;
    UNROLL for (int j = 0; j < Output::kColumns; ++j) output(i, j) *= shrink;
  }

  DEVICE void exponentiate(Scores& scores, const float* offset) {
    UNROLL for (int i = 0; i < kRows; ++i) {
      float sum = 0;
      UNROLL for (int j = 0; j < Scores::kColumns; ++j) {
        scores(i, j) = gpu::exp2(gpu::fma(scores(i, j), rate_, -offset[i]));
        sum = j == 0 ? scores(i, j) : sum + scores(i, j);
      }
      sum_[i] += sum;
      gpu::compute_now(sum_[i]);
    }
  }

  float scale_, rate_;
  bool one_step_;
  float reference_[kRows];
  float sum_[kRows];  // covers only this lane's keys
};

DEVICE Weights as_weights(const Scores& scores) {
  Weights weights;
  UNROLL for (int m = 0; m < kRowTiles; ++m) {
    UNROLL for (int k = 0; k < kKeyTiles; ++k) weights.tile[m][k] = as_factor(scores.tile[m][k]);
  }
  return weights;
}
