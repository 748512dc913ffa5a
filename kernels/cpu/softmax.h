// The online softmax, of one row in each lane.
#pragma once

#include "vector.h"

namespace cpu_attention {
namespace {

struct Softmax {
  Floats largest = broadcast(-kInfinity);
  Floats sum = {};

  // Takes in a new largest score, and returns the factor by which the output so far must shrink.
  Floats raise(Floats score) {
    const Floats before = largest;
    largest = max(score, largest);
    const Floats shrink = exp(before - origin());
    sum *= shrink;
    return shrink;
  }

  // What to subtract from the scores. Until a row sees a key that is 0, as inf - inf is NaN.
  Floats origin() const { return largest == -kInfinity ? Floats{} : largest; }

  Floats normaliser() const { return sum == 0 ? Floats{} : 1.0f / sum; }

  float log_sum_exp(int lane) const { return largest[lane] + __builtin_logf(sum[lane]); }
};

}  // namespace
}  // namespace cpu_attention
