// The running softmax of a thread's two rows. Four adjacent lanes share each row.
#pragma once

#include "hopper/mask.h"

// What the epilogue needs of a finished softmax.
struct RowTotals {
  float maximum[2], lane_sum[2];
};

class Softmax {
 public:
  DEVICE explicit Softmax(const AttentionArgs& args) : args_(args) {}

  DEVICE RowTotals totals() const {
    const float scale = kScaledScores ? 1.0f : args_.scale;
    return {{maximum_[0] * scale, maximum_[1] * scale}, {sum_[0], sum_[1]}};
  }

  // Turns a tile's first scores into probabilities, in place.
  DEVICE void start(Scores& scores) {
    UNROLL for (int half = 0; half < 2; ++half) {
      set_maximum(half, row_maximum(scores, half));
      sum_[half] = 0;
    }
    exponentiate(scores);
  }

  // The same for later scores. Returns whether the output so far needs `rescale`. The maxima are
  // kept for as long as no score passes them by kSlack, which saves 5-12% of the whole time.
  DEVICE bool step(Scores& scores) {
    const bool rises = gpu::warp_any(passes_limit(scores));
    if (rises) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float old = maximum_[half];
        set_maximum(half, gpu::max(old, row_maximum(scores, half)));
        factor_[half] = gpu::exp2(exponent(kScaledScores ? old : log2_units(old), half, 1.0f));
        sum_[half] *= factor_[half];
      }
    }
    exponentiate(scores);
    return rises;
  }

  DEVICE void rescale(Output& output) const {
    UNROLL for (int i = 0; i < V_HEAD_DIM / 2; ++i) output[i] *= factor_[half_of(i)];
  }

 private:
  // A maximum may lag this far behind, in log2 units, without harm to 16-bit probabilities.
  static constexpr float kSlack = 8.0f;

  DEVICE float to_log2() const { return kScaledScores ? kLog2E : args_.scale * kLog2E; }
  DEVICE float log2_units(float score) const { return sm90a::rounded_product(score, to_log2()); }

  DEVICE static float row_maximum(const Scores& scores, int half) {
    float even = scores[2 * half], odd = scores[2 * half + 1];
    UNROLL for (int i = 4 + 2 * half; i < kKeys / 2; i += 4) {
      even = gpu::max(even, scores[i]);
      odd = gpu::max(odd, scores[i + 1]);
    }
    float largest = gpu::max(even, odd);
    largest = gpu::max(largest, gpu::shuffle_xor(largest, 1));
    return gpu::max(largest, gpu::shuffle_xor(largest, 2));
  }

  DEVICE void set_maximum(int half, float maximum) {
    maximum_[half] = maximum;
    const float finite = maximum == minus_infinity() ? 0.0f : maximum;
    offset_[half] = kScaledScores ? finite : log2_units(finite);
  }

  // Against a value that is not negative, floats compare as their bits do, and integers have a
  // three-way maximum. Counting negative scores as 0 can only raise a false alarm.
  DEVICE bool passes_limit(const Scores& scores) const {
    bool passes = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      int largest = 0;
      UNROLL for (int i = 2 * half; i < kKeys / 2; i += 4) {
        largest =
            sm90a::max_of_three(largest, gpu::to_bits(scores[i]), gpu::to_bits(scores[i + 1]));
      }
      passes |= (gpu::from_bits(largest) - maximum_[half]) * to_log2() > kSlack;
    }
    return passes;
  }

  // A bias may be the most negative finite value, which must not be scaled before the subtraction.
  DEVICE float exponent(float score, int half, float plain_scale) const {
    return kScaledScores ? (score - offset_[half]) * kLog2E
                         : gpu::fma(score, plain_scale, -offset_[half]);
  }

  DEVICE void exponentiate(Scores& scores) {
    UNROLL for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = gpu::exp2(exponent(scores[i], half_of(i), to_log2()));
      sum_[half_of(i)] += scores[i];
    }
  }

  const AttentionArgs& args_;
  float maximum_[2], offset_[2], sum_[2], factor_[2];
};
