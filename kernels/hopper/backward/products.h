// A consumer's matrix products. Each is started here, and waited for by the main loop.
#pragma once

#include "hopper/backward/layout.h"

DEFINE_WGMMA(add_scores, NBATCH_FA, 0)
DEFINE_WGMMA(add_gradient, HEAD_DIM, 1)
#if V_HEAD_DIM != HEAD_DIM
DEFINE_WGMMA(add_gradient, V_HEAD_DIM, 1)
#endif
DEFINE_WGMMA_OF_TRANSPOSE(add_query_gradient, NBATCH_FA)

// Scores in 16 bits. Their accumulators are already laid out as a left operand must be.
struct PackedScores {
  DEVICE explicit PackedScores(const Scores& scores) {
    UNROLL for (int i = 0; i < kStepRows / 16; ++i) of[i] = pack_floats<8, Element>(scores + 8 * i);
  }

  Words<4> of[kStepRows / 16];
};

// K Q^T or V dO^T, for a consumer's 64 keys.
template <int kColumns>
class ScoreProduct {
 public:
  DEVICE ScoreProduct(Panels<kTileKeys, kColumns>& keys, int first_key)
      : keys_(describe(keys) + keys.offset(first_key, 0)) {
#if KV_IN_REGISTERS
    const int key = first_key + warp_index() % 4 * kWarpRows + lane_index() % 16;
    UNROLL for (int step = 0; step < kSteps; ++step) {
      held_[step] = gpu::load_matrices(keys.at(key, 16 * step + lane_index() / 16 * 8));
    }
#endif
  }

  DEVICE void start(Scores& scores, const Panels<kStepRows, kColumns>& rows) const {
    sm90a::wgmma_begin();
    UNROLL for (int step = 0; step < kSteps; ++step) {
      add_scores(scores, keys(step), describe(rows) + rows.offset(0, 16 * step), step);
    }
    sm90a::wgmma_commit();
  }

 private:
  static constexpr int kSteps = ceil_div(kColumns, 16);

#if KV_IN_REGISTERS
  DEVICE Words<4> keys(int step) const { return held_[step]; }
  Words<4> held_[kSteps];
#else
  DEVICE sm90a::Descriptor keys(int step) const { return keys_ + KeyPanels::offset(0, 16 * step); }
#endif
  const sm90a::Descriptor keys_;
};

// dK or dV of a consumer's keys, summed over a tile's steps: dS^T Q or P^T dO.
template <int kColumns>
class KeyGradient {
 public:
  DEVICE KeyGradient() { UNROLL for (float& value : sum_) value = 0; }

  DEVICE void start(const PackedScores& scores, const Panels<kStepRows, kColumns>& rows) {
    sm90a::pin(sum_);
    sm90a::wgmma_begin();
    UNROLL for (int step = 0; step < kStepRows / 16; ++step) {
      add_gradient(sum_, scores.of[step], describe(rows) + rows.offset(16 * step, 0), true);
    }
    sm90a::wgmma_commit();
  }

  DEVICE void finish() { sm90a::wgmma_wait<0>(sum_); }

  // `warp_key` is the first of this warp's 16 keys.
  DEVICE void store(void* tensor, const RowStrides& strides, const Sequence& sequence, int kv_head,
                    int warp_key, float factor) const {
    auto word = [&](int i) {
      return gpu::pack(sum_[2 * i] * factor, sum_[2 * i + 1] * factor, Element{});
    };
    UNROLL for (int half = 0; half < 2; ++half) {
      const int key = warp_key + lane_row(half);
      Element* row = static_cast<Element*>(tensor) + sequence.key_offset(strides, kv_head, key);
      store_row<kColumns>(row, key < sequence.kv_len, half, word);
    }
  }

 private:
  float sum_[kColumns / 2];
};
