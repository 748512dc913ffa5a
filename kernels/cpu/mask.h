// What happens to a score before the softmax: the soft cap, and the mask.
#pragma once

#include "head.h"

namespace cpu_attention {
namespace {

INLINED Floats soft_cap(Floats scores, float cap) { return tanh(scores * (1 / cap)) * cap; }

#if MASK == MASK_BOOL
constexpr MaskElement kHidden = 0;

INLINED Floats read_bias(const MaskElement* mask) {
  return zero_extend(read<Bytes>(mask)) == 0 ? broadcast(-kInfinity) : Floats{};
}

INLINED Floats add_bias(Floats scores, Floats bias) { return bias == 0 ? scores : bias; }
#else
#if MASK == MASK_BIAS_FP32 || DTYPE == DTYPE_FP32
constexpr MaskElement kHidden = -kInfinity;

INLINED Floats read_bias(const MaskElement* mask) { return read<Floats>(mask); }
#else
constexpr MaskElement kHidden = DTYPE == DTYPE_FP16 ? 0xfc00 : 0xff80;

INLINED Floats read_bias(const MaskElement* mask) { return widen(read<Elements>(mask)); }
#endif

INLINED Floats add_bias(Floats scores, Floats bias) { return scores + bias; }
#endif

NOT_INLINED inline Floats gather_bias(const MaskElement* mask, long long stride, int count) {
  MaskElement gathered[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) gathered[lane] = mask[lane * stride];
  return read_bias(gathered);
}

// One row's mask for kLanes keys, as a bias. Lanes past the last key hold anything.
INLINED Floats load_bias(const AttentionArgs& args, const Row& row, int key) {
  const long long stride = args.mask_strides.key;
  const int count = min(kLanes, args.kv_len - key);
  if (stride == 1 && count == kLanes) return read_bias(row.mask + key);
  return gather_bias(row.mask + key * stride, stride, count);
}

// How many rows of the mask a run of `count` query rows reads: its first ones have them all.
inline int distinct_mask_rows(const AttentionArgs& args, int count) {
  if (args.mask_strides.row != 0 && args.q_len > 1) return count;
  return args.mask_strides.head == 0 ? 1 : min(count, args.heads / args.kv_heads);
}

// Drops the keys at either end that the mask hides from all rows, which is most often none or all.
inline Keys trim_hidden(const AttentionArgs& args, const Row* rows, int count, Keys keys) {
  if (MASK == MASK_NONE) return keys;
  count = distinct_mask_rows(args, count);
  const auto hidden = [&](int key) {
    for (int row = 0; row < count; ++row) {
      if (rows[row].mask[key * args.mask_strides.key] != kHidden) return false;
    }
    return true;
  };
  while (!keys.empty() && hidden(keys.begin)) ++keys.begin;
  while (!keys.empty() && hidden(keys.end - 1)) --keys.end;
  return keys;
}

}  // namespace
}  // namespace cpu_attention
