// A consumer's two matrix products. Each is started, and finished later, with other work between.
#pragma once

#include "common/sm90a_wgmma.h"
#include "hopper/layout.h"

#if FP8_QUERY
DEFINE_FP8_WGMMA(add_scores, NBATCH_FA)
DEFINE_FP8_WGMMA(add_output, OUTPUT_COLUMNS)
#elif FP8_KEYS
DEFINE_WGMMA(add_scores, NBATCH_FA, 0)
DEFINE_FP16_WGMMA(add_output, OUTPUT_COLUMNS, 1)
#else
DEFINE_WGMMA(add_scores, NBATCH_FA, 0)
DEFINE_WGMMA(add_output, OUTPUT_COLUMNS, 1)
#endif

// Q K^T. Two consumers that share rows both need all of it. With SHARE_SCORES each sums over every
// other pair of steps, and they exchange their halves in that many rounds.
class ScoreProduct {
 public:
  DEVICE explicit ScoreProduct(int consumer) : consumer_(consumer) {}

  DEVICE void take_queries(unsigned tile_turn) {
    auto& ring = shared().query_ring;
    ring.await(tile_turn);
#if Q_IN_REGISTERS
    // The assembler would keep these addresses for all tiles, and spill them beside a mask. It
    // moves no shuffle out of a loop.
    const int lane = MASK == MASK_NONE ? lane_index() : gpu::shuffle(lane_index(), lane_index());
    const int row = first_row_of(consumer_) + warp_index() % 4 * kWarpRows + lane % 16;
    UNROLL for (int step = 0; step < kSteps; ++step) {
      const int column = first_column() + column_at(step) + lane / 16 * (kStepWidth / 2);
      queries_[step] = gpu::load_matrices(shared().queries[ring.stage(tile_turn)].at(row, column));
    }
    gpu::sync_warp();  // one lane releases the buffer for all
#endif
  }

  // Call this after each of a tile's products. It releases Q's buffer once that is no longer read.
  DEVICE void after_product(unsigned tile_turn, bool first, bool last) {
    if (Q_IN_REGISTERS ? first : last) shared().query_ring.release(tile_turn);
  }

  DEVICE void await_keys() { shared().key_ring.await(turn_); }

  DEVICE void start(Scores& scores, unsigned tile_turn) {
    const sm90a::Descriptor keys =
        describe(shared().keys[turn_ % kKeyStages]) + first_column() * kFactorBytes;
    sm90a::wgmma_begin();
    UNROLL for (int step = 0; step < kSteps; ++step) {
      add_scores(scores, queries(tile_turn, step), keys + KeyPanels::offset(0, column_at(step)),
                 step);
    }
    sm90a::wgmma_commit();
  }

  template <int kLaterProducts>
  DEVICE void finish(Scores& scores) {
    sm90a::wgmma_wait<kLaterProducts>(scores);
    release_keys();
    exchange(scores);
  }

  DEVICE void release_keys() {
    if (!LATENT_VALUES) shared().key_ring.release(turn_);
    ++turn_;
  }

 private:
  static constexpr int kSteps =
      SHARE_SCORES ? 2 * QueryPanels::kCount : ceil_div(HEAD_DIM, kStepWidth);

  DEVICE int first_column() const { return SHARE_SCORES ? consumer_ % 2 * 2 * kStepWidth : 0; }
  DEVICE static constexpr int column_at(int step) {
    return (SHARE_SCORES ? step + step / 2 * 2 : step) * kStepWidth;
  }

  // Each writes where it last read, so one barrier a round is enough.
  DEVICE void exchange(Scores& scores) {
#if SHARE_SCORES
    constexpr int kVectors = kKeys / 8 / SHARE_SCORES;
    UNROLL for (int first = 0; first < kKeys / 2; first += 4 * kVectors, swapped_ ^= 1) {
      const int thread = gpu::thread_index() % kWarpgroupThreads, own = consumer_ ^ swapped_;
      UNROLL for (int i = 0; i < kVectors; ++i) {
        store_floats<4>(shared().half_scores[own][i][thread].at, scores + first + 4 * i);
      }
      sm90a::wait_at(kFirstPairBarrier + uniform(warp_index() % 4), 2 * kWarpSize);
      UNROLL for (int i = 0; i < kVectors; ++i) {
        float other[4];
        load_floats<4>(other, shared().half_scores[own ^ 1][i][thread].at);
        UNROLL for (int j = 0; j < 4; ++j) scores[first + 4 * i + j] += other[j];
      }
    }
#endif
  }

#if Q_IN_REGISTERS
  DEVICE Words<4> queries(unsigned, int step) const { return queries_[step]; }
  Words<4> queries_[kSteps];
#else
  DEVICE sm90a::Descriptor queries(unsigned tile_turn, int step) const {
    return describe(shared().queries[tile_turn % Q_STAGES]) +
           (QueryPanels::offset(first_row_of(consumer_), 0) + first_column() * kFactorBytes) +
           QueryPanels::offset(0, column_at(step));
  }
#endif
  static constexpr int kFirstPairBarrier = 8;  // those below are for taking turns
  const int consumer_;
  unsigned turn_ = 0;
  int swapped_ = 0;
};

// P V. The scores' accumulators are already laid out as its left operand must be; in FP8 that is so
// for the order of keys that converter.h gives V.
class ValueProduct {
 public:
  DEVICE explicit ValueProduct(int consumer) : consumer_(consumer) {}

  DEVICE void take_probabilities(const Scores& p) {
    UNROLL for (int word = 0; word < 4 * kSteps; ++word) {
#if FP8_QUERY
      const int i = word / 2 * 8 + word % 2 * 2;
      weights_[word / 4].at[word % 4] = sm90a::pack_e4m3(p[i], p[i + 1], p[i + 4], p[i + 5]);
#else
      weights_[word / 4].at[word % 4] = gpu::pack(p[2 * word], p[2 * word + 1], ValueElement{});
#endif
    }
  }

  DEVICE void await_values() { value_ring().await(turn_); }

  DEVICE void start(Output& output) {
    await_values();
    sm90a::pin(output);
    sm90a::wgmma_begin();
    UNROLL for (int step = 0; step < kSteps; ++step) {
      add_output(output, weights_[step], values(step), true);
    }
    sm90a::wgmma_commit();
  }

  DEVICE void finish(Output& output) {
    sm90a::wgmma_wait<0>(output);
    release_values();
  }

  DEVICE void release_values() { value_ring().release(turn_++); }

 private:
  static constexpr int kSteps = kKeys / kStepWidth;

  DEVICE sm90a::Descriptor values(int step) const {
    const int column = first_column_of(consumer_);
#if FP8_QUERY
    const auto& panels = shared().transposed_values;
    const unsigned key = turn_ % kValueStages * kKeys + kStepWidth * step;
    return describe(panels) + panels.offset(column, 0) +
           (key / panels.kWidth * panels.kPanelBytes + key % panels.kWidth);
#else
    return describe(value_buffer(turn_)) + ValuePanels::offset(0, column) +
           ValuePanels::offset(kStepWidth * step, 0);
#endif
  }

  const int consumer_;
  Words<4> weights_[kSteps];
  unsigned turn_ = 0;
};
