// From the totals of a row's softmax to its log-sum-exp and the factor of its output.
#pragma once

#include "common/dropout.h"
#include "common/mask.h"

// exp(reference - top), where top is at least `reference` and either may be -inf.
DEVICE float relative_weight(float reference, float top) {
  return reference == top ? 1.0f : gpu::exp2((reference - top) * kLog2E);
}

struct RowEnd {
  // The output so far and `sum` are in units of exp(reference). The head's sink joins them here.
  DEVICE RowEnd(const AttentionArgs& args, int head, float reference, float sum)
      : reference_(reference), sum_(sum), gain_(Dropout::gain(args)) {
    if constexpr (WITH_SINKS) {
      const float sink = args.sinks[head];
      reference_ = gpu::max(reference, sink);
      gain_ *= relative_weight(reference, reference_);
      sum_ = sum * relative_weight(reference, reference_) + relative_weight(sink, reference_);
    }
  }

  DEVICE float factor() const { return sum_ == 0 ? 0.0f : gain_ * gpu::reciprocal(sum_); }
  DEVICE float log_sum_exp() const { return reference_ + gpu::log2(sum_) * kLn2; }

 private:
  float reference_, sum_, gain_;
};
