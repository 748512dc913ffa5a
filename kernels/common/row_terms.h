// What the backward pass needs to know of a query row before it meets any key.
//
// With these, a score's weight is P = exp(score - lse), and its gradient is P (dO . V - delta).
#pragma once

#include "common/backward_args.h"
#include "common/mask.h"

constexpr bool kHasBias = MASK == MASK_BIAS || MASK == MASK_BIAS_FP32;
// Scaling the log-sum-exp and the scores by log2(e) apart saves an instruction a score, but rounds
// them apart too, which fp32 results would show.
constexpr bool kOffsetInLog2 = !kHasBias && DTYPE != DTYPE_FP32;

struct RowTerms {
  // A row past the end, and one that sees no key, gives every key the weight 0.
  DEVICE static RowTerms none() { return {-minus_infinity(), 0, 0}; }

  // `score` is what Scoring::deferred_score and the mask have made of a product.
  DEVICE float weight(float score, const Scoring& scoring) const {
    if constexpr (kHasBias) return gpu::exp2(gpu::fma(score - offset, kLog2E, -lost_bits));
    const float scale = scoring.deferred_scale();
    if constexpr (kOffsetInLog2) return gpu::exp2(gpu::fma(score, scale * kLog2E, -offset));
    return gpu::exp2(gpu::fma(score, scale, -offset) * kLog2E);
  }

  float offset;     // the log-sum-exp; in log2 units if kOffsetInLog2
  float lost_bits;  // what a huge log-sum-exp has rounded away, in log2 units; 0 without a bias
  float delta;      // dO . O, less the gradient of the log-sum-exp
};

template <int kLanes>
DEVICE float sum_over_lanes(float value) {
  UNROLL for (int lanes = 1; lanes < kLanes; lanes *= 2) value += gpu::shuffle_xor(value, lanes);
  return value;
}

// kLanes adjacent lanes share a row, which may lie past the end, and each gets its terms. A whole
// warp calls this.
template <int kLanes>
DEVICE RowTerms row_terms(const BackwardArgs& args, const Sequence& sequence, int head, int row) {
  constexpr int kChunk = 16 / sizeof(Element);
  const bool exists = row < sequence.q_len;
  const int lane = lane_index() % kLanes;
  row = lesser(row, sequence.q_len - 1);
  const Element* output = static_cast<const Element*>(args.output) +
                          sequence.row_offset(args.output_strides, head, row);
  const Element* gradient = static_cast<const Element*>(args.output_gradient) +
                            sequence.row_offset(args.output_gradient_strides, head, row);
  const long long flat_row = sequence.flat_row(args, head, row);
  const float lse = args.lse[flat_row];
  float delta = lane == 0 && args.lse_gradient ? -args.lse_gradient[flat_row] : 0;
  UNROLL for (int first = 0; first < V_HEAD_DIM; first += kLanes * kChunk) {
    if (const int column = first + lane * kChunk; column < V_HEAD_DIM) {
      float left[kChunk], right[kChunk];
      load_floats<kChunk>(left, output + column);
      load_floats<kChunk>(right, gradient + column);
      UNROLL for (int i = 0; i < kChunk; ++i) delta = gpu::fma(left[i], right[i], delta);
    }
  }
  RowTerms terms{kOffsetInLog2 ? lse * kLog2E : lse, 0, sum_over_lanes<kLanes>(delta)};
  const bool sees_keys = exists && lse != minus_infinity();

  if constexpr (kHasBias) {
    // A row of padding may have the lowest finite bias for every key. That swallows the products,
    // and the logarithm of how many keys tie, which is therefore found again from the bias alone.
    constexpr float kSwallowing = 0x1p28f;
    const bool is_huge = sees_keys && gpu::abs(lse) >= kSwallowing;
    const KeyRange keys = is_huge ? sequence.keys_seen_by(row) : KeyRange{0, 0};
    const MaskElement* biases = mask_row(args, sequence, head, row);
    float ties = 0;
    for (int key = keys.begin + lane; key < keys.end; key += kLanes) {
      ties += mask_bias_at(args, biases, key) == lse;
    }
    terms.lost_bits = gpu::log2(gpu::max(sum_over_lanes<kLanes>(ties), 1.0f));
  }
  return sees_keys ? terms : RowTerms::none();
}
