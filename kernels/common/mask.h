// The mask tensor that the macro MASK names: its elements, and the keys that padding leaves.
#pragma once

#include "common/numbers.h"
#include "common/score.h"
#include "common/sequence.h"

using Scoring = ScoreRule<float, gpu::tanh>;

#if MASK == MASK_BOOL
using MaskElement = unsigned char;
#elif MASK == MASK_BIAS_FP32
using MaskElement = float;
#else
using MaskElement = Element;
#endif

// An element as the bias that Scoring::masked takes.
DEVICE float mask_bias(unsigned char attend) { return attend ? 0.0f : minus_infinity(); }
template <class T>
DEVICE float mask_bias(T bias) {
  return to_float(bias);
}

DEVICE const MaskElement* mask_row(const AttentionArgs& args, const Sequence& sequence, int head,
                                   int row) {
  return static_cast<const MaskElement*>(args.mask) +
         sequence.row_offset(args.mask_strides, head, row);
}

DEVICE float mask_bias_at(const AttentionArgs& args, const MaskElement* row, int key) {
  return mask_bias(row[key * args.mask_strides.key]);
}

// Whether every row is contiguous and starts on a multiple of `bytes`, a power of two.
DEVICE bool mask_is_aligned(const AttentionArgs& args, int bytes) {
  const MaskStrides& strides = args.mask_strides;
  const unsigned long long steps =
      (strides.batch | strides.head | strides.row) * sizeof(MaskElement);
  return strides.key == 1 && (steps | reinterpret_cast<unsigned long long>(args.mask)) % bytes == 0;
}

// A padding mask is the same for every query of a head. The keys that it hides at either end may
// hold anything, so a kernel must keep them out of its products: a weight of 0 does not hide a NaN.
DEVICE bool is_padding_mask(const AttentionArgs& args) {
  return MASK != MASK_NONE && args.mask_strides.row == 0;
}

// Narrows `keys` to those from the first to the last that a row of the mask leaves visible. A
// finite bias hides nothing, however low it is. A whole warp calls this, and every lane gets the
// answer. A lane has kReads reads in flight at each end.
template <int kReads = 8>
DEVICE KeyRange trim_padding(const AttentionArgs& args, const MaskElement* row, KeyRange keys) {
  if (keys.empty()) return keys;
  constexpr int kStride = kReads * kWarpSize;
  // The first key is kept negated, so that warp_max finds both ends.
  int negated_first = -keys.end, last = keys.begin - 1;
  auto look = [&](int start) {
    UNROLL for (int i = 0; i < kReads; ++i) {
      const int key =
          lesser(greater(start + i * kWarpSize + lane_index(), keys.begin), keys.end - 1);
      if (mask_bias_at(args, row, key) != minus_infinity()) {
        negated_first = greater(negated_first, -key);
        last = greater(last, key);
      }
    }
  };
  // The search moves inwards from both ends, so little padding costs one round of reads.
  for (KeyRange unread = keys; !unread.empty();) {
    look(unread.begin);
    look(unread.end - kStride);
    negated_first = gpu::warp_max(negated_first);
    last = gpu::warp_max(last);
    if (-negated_first >= unread.begin + kStride)
      unread.begin += kStride;
    else if (last >= unread.end - kStride)
      break;
    if (last < unread.end - kStride) unread.end -= kStride;
  }
  return {-negated_first, last + 1};
}

// Trims for `count` adjacent heads that share their keys, starting with the head of `row`. A key
// stays if any of them needs it.
template <int kReads = 8>
DEVICE KeyRange trim_shared_padding(const AttentionArgs& args, const MaskElement* row, int count,
                                    KeyRange keys) {
  KeyRange kept{0, 0};
  NO_UNROLL do {
    kept = kept.joined(trim_padding<kReads>(args, row, keys));
    row += args.mask_strides.head;
  }
  while (--count > 0 && args.mask_strides.head != 0 && !kept.covers(keys));
  return kept;
}
