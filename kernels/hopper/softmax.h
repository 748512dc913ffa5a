// The running softmax of a thread's two rows. Four adjacent lanes share each row.
#pragma once

#include "hopper/exact_sum.h"
#include "hopper/share.h"

// Probabilities are this many times their true size, which lifts small ones into FP8's range.
constexpr int kWeightShift = FP8_QUERY ? 7 : 0;
constexpr float kWeightGain = 1 << kWeightShift;

// What the epilogue needs of a finished softmax.
struct RowTotals {
  float maximum[2], lane_sum[2];
};

class Softmax {
 public:
  DEVICE explicit Softmax(const AttentionArgs& args) : args_(args) {}

  DEVICE RowTotals totals() const {
    const float scale = deferred_scale();
    return {{maximum_[0] * scale, maximum_[1] * scale},
            {sum_[0] / kWeightGain, sum_[1] / kWeightGain}};
  }

  // Turns a tile's first scores into probabilities, in place.
  DEVICE void start(Scores& scores, const Tile& tile) {
    descales_ = tile.descales;
    UNROLL for (int half = 0; half < 2; ++half) {
      maximum_[half] = row_maximum(scores, half);
      sum_[half] = 0;
    }
    exponentiate(scores, choose_offsets());
  }

  // Does the same for later scores, and returns whether the output so far needs `rescale`. The
  // maxima are kept until a score passes them by kSlack, which saves 5-12% of the kernel's time.
  DEVICE bool step(Scores& scores) {
    const float top[] = {top_excess(scores, 0), top_excess(scores, 1)};
    const bool rises = gpu::warp_any(!(top[0] <= kLimit && top[1] <= kLimit));
    bool large_offset = false;
    if (rises) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float old = maximum_[half];
        maximum_[half] = gpu::max(old, row_maximum(scores, half));
        factor_[half] = gpu::exp2((old - finite_maximum(half)) * to_log2());
        sum_[half] *= factor_[half];
      }
      large_offset = choose_offsets();
    }
    exponentiate(scores, large_offset);
    return rises;
  }

  DEVICE void rescale(Output& output, ExactSum& exact) const {
    UNROLL for (int i = 0; i < OUTPUT_COLUMNS / 2; ++i) output[i] *= factor_[half_of(i)];
    UNROLL for (int half = 0; half < 2; ++half) exact.rescale(half, factor_[half]);
  }

 private:
  // A maximum may lag this far behind, in log2 units, without harm to 16-bit probabilities. FP8's
  // end at 2^8.8, and their shift uses most of that.
  static constexpr float kSlack = FP8_QUERY ? 1.8f : 8.0f, kLimit = kWeightShift + kSlack;
  // An offset is a row's maximum in log2 units. Its rounding error multiplies the probabilities, by
  // at most 1 + 1e-5 for offsets up to this size.
  static constexpr float kLargestOffset = 256.0f;

  DEVICE float deferred_scale() const { return Scoring(args_, descales_).deferred_scale(); }
  DEVICE float to_log2() const { return deferred_scale() * kLog2E; }
  DEVICE static float shifted(float exponent) {
    return FP8_QUERY ? exponent + kWeightShift : exponent;
  }

  // A row that has seen no key has only scores of -inf, which weigh 0 against any finite maximum.
  DEVICE float finite_maximum(int half) const {
    return maximum_[half] == minus_infinity() ? 0.0f : maximum_[half];
  }

  DEVICE static float row_maximum(const Scores& scores, int half) {
    float even = scores[2 * half], odd = scores[2 * half + 1];
    UNROLL for (int i = 4 + 2 * half; i < kKeys / 2; i += 4) {
      even = gpu::max(even, scores[i]);
      odd = gpu::max(odd, scores[i + 1]);
    }
    return row_max(gpu::max(even, odd));
  }

  // Returns whether one of the thread's offsets is too large to use, as that of an empty row is.
  DEVICE bool choose_offsets() {
    UNROLL for (int half = 0; half < 2; ++half) offset_[half] =
        -shifted(-maximum_[half] * to_log2());
    return gpu::max(gpu::abs(offset_[0]), gpu::abs(offset_[1])) > kLargestOffset;
  }

  // The excess of the row's largest score. Scores are compared as integers, which have a three-way
  // maximum instruction and order floats correctly from 0 up. Negative scores count as 0, which at
  // worst causes a needless rescale.
  DEVICE float top_excess(const Scores& scores, int half) const {
    int largest = 0;
    UNROLL for (int i = 2 * half; i < kKeys / 2; i += 4) {
      largest = sm90a::max_of_three(largest, gpu::to_bits(scores[i]), gpu::to_bits(scores[i + 1]));
    }
    return excess(gpu::from_bits(largest), half);
  }

  // One FMA scales a score and takes the offset away. Where that would round too much, as under
  // the lowest finite bias, the maximum is subtracted first.
  DEVICE void exponentiate(Scores& scores, bool large_offset) {
    if (gpu::warp_any(large_offset)) {
      sum_powers(scores, [&](float score, int half) {
        return shifted((score - finite_maximum(half)) * to_log2());
      });
      offset_[0] = offset_[1] = minus_infinity();  // so that the next step passes the limit
    } else {
      sum_powers(scores, [&](float score, int half) { return excess(score, half); });
    }
  }

  template <class Exponent>
  DEVICE void sum_powers(Scores& scores, Exponent exponent) {
    UNROLL for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = gpu::exp2(exponent(scores[i], half_of(i)));
      sum_[half_of(i)] += scores[i];
    }
  }

  // How far a score lies above its row's maximum, in log2 units and with the shift.
  DEVICE float excess(float score, int half) const {
    return gpu::fma(score, to_log2(), -offset_[half]);
  }

  const AttentionArgs& args_;
  Descales descales_;
  float maximum_[2], offset_[2], sum_[2], factor_[2];
};
