// How the product of a query and a key becomes a score: it is scaled, then capped, then masked.
#pragma once

#include "common/args.h"
#include "common/portable.h"

#ifndef WITH_SINKS
#define WITH_SINKS 0  // 1 gives every row one more score, its head's sink, whose value is 0
#endif

// Value is a float on a GPU and a vector of floats on a CPU, and kTanh is that machine's tanh.
// Reading the mask and hiding keys outside the band depend on a family's layout, so stay with it.
template <class Value, Value (*kTanh)(Value)>
class ScoreRule {
 public:
  PORTABLE explicit ScoreRule(const AttentionArgs& args) : args_(args) {}

  // The score before the mask. A family that multiplies by `factor` while it sums the product
  // calls `capped` alone.
  PORTABLE Value score(Value product) const { return capped(product * factor()); }
  PORTABLE float factor() const { return SOFTCAP ? args_.scale / args_.softcap : args_.scale; }
  PORTABLE Value capped(Value scaled) const {
    if constexpr (SOFTCAP) return args_.softcap * kTanh(scaled);
    return scaled;
  }

  // A softmax multiplies its scores by log2(e) anyway, and can apply the scale in the same
  // instruction, unless a cap or a bias has to come after the scale. A family that saves this
  // multiplication calls `deferred_score`, and its softmax multiplies by `deferred_scale`.
  static constexpr bool kDefersScale = !SOFTCAP && (MASK == MASK_NONE || MASK == MASK_BOOL);
  PORTABLE Value deferred_score(Value product) const {
    return kDefersScale ? product : score(product);
  }
  PORTABLE float deferred_scale() const { return kDefersScale ? args_.scale : 1.0f; }

  // Applies an element of the mask. A boolean comes as a bias of 0 or -inf, and replaces the score
  // that it hides, so that a NaN there is hidden too.
  PORTABLE static Value masked(Value score, Value bias) {
    if constexpr (MASK == MASK_BOOL) return bias == 0 ? score : bias;
    return score + bias;
  }

 private:
  const AttentionArgs& args_;
};
