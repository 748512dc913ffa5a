// A consumer's two matrix products. Each is started, and finished later, with other work between.
#pragma once

#include "common/sm90a_wgmma.h"
#include "hopper/layout.h"

DEFINE_WGMMA(add_scores, NBATCH_FA, 0)
DEFINE_WGMMA(add_output, V_HEAD_DIM, 1)

// Q K^T.
class ScoreProduct {
 public:
  DEVICE explicit ScoreProduct(int consumer) : first_row_(consumer * kConsumerRows) {}

  DEVICE void take_queries(unsigned tile_turn) {
    auto& ring = shared().query_ring;
    ring.await(tile_turn);
#if Q_IN_REGISTERS
    const int row = first_row_ + warp_index() % 4 * kWarpRows + lane_index() % 16;
    UNROLL for (int step = 0; step < kSteps; ++step) {
      const int column = 16 * step + lane_index() / 16 * 8;
      queries_[step] = gpu::load_matrices(shared().queries[ring.stage(tile_turn)].at(row, column));
    }
#endif
  }

  // Call this after each of a tile's products. It releases Q's buffer once that is no longer read.
  DEVICE void after_product(unsigned tile_turn, bool first, bool last) {
    if (Q_IN_REGISTERS ? first : last) shared().query_ring.release(tile_turn);
  }

  DEVICE void await_keys() { shared().key_ring.await(turn_); }

  DEVICE void start(Scores& scores, unsigned tile_turn) {
    const sm90a::Descriptor keys = describe(shared().keys[turn_ % NSTAGES]);
    sm90a::wgmma_begin();
    UNROLL for (int step = 0; step < kSteps; ++step) {
      add_scores(scores, queries(tile_turn, step), keys + KeyPanels::offset(0, 16 * step), step);
    }
    sm90a::wgmma_commit();
  }

  template <int kLaterProducts>
  DEVICE void finish(Scores& scores) {
    sm90a::wgmma_wait<kLaterProducts>(scores);
    release_keys();
  }

  DEVICE void release_keys() { shared().key_ring.release(turn_++); }

 private:
  static constexpr int kSteps = ceil_div(HEAD_DIM, 16);

#if Q_IN_REGISTERS
  DEVICE Words<4> queries(unsigned, int step) const { return queries_[step]; }
  Words<4> queries_[kSteps];
#else
  DEVICE sm90a::Descriptor queries(unsigned tile_turn, int step) const {
    return describe(shared().queries[tile_turn % Q_STAGES]) + QueryPanels::offset(first_row_, 0) +
           QueryPanels::offset(0, 16 * step);
  }
#endif
  const int first_row_;
  unsigned turn_ = 0;
};

// P V. The scores' accumulators are already laid out as its left operand must be.
class ValueProduct {
 public:
  DEVICE void take_probabilities(const Scores& scores) {
    UNROLL for (int word = 0; word < kKeys / 4; ++word) {
      weights_[word / 4].at[word % 4] =
          gpu::pack(scores[2 * word], scores[2 * word + 1], Element{});
    }
  }

  DEVICE void await_values() { shared().value_ring.await(turn_); }

  DEVICE void start(Output& output) {
    await_values();
    const sm90a::Descriptor values = describe(shared().values[turn_ % NSTAGES]);
    sm90a::pin(output);
    sm90a::wgmma_begin();
    UNROLL for (int step = 0; step < kKeys / 16; ++step) {
      add_output(output, weights_[step], values + ValuePanels::offset(16 * step, 0), true);
    }
    sm90a::wgmma_commit();
  }

  DEVICE void finish(Output& output) {
    sm90a::wgmma_wait<0>(output);
    release_values();
  }

  DEVICE void release_values() { shared().value_ring.release(turn_++); }

 private:
  Words<4> weights_[kKeys / 16];
  unsigned turn_ = 0;
};
