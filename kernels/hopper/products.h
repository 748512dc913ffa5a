// A consumer's two matrix products. Each is started, and finished later, with other work between.
#pragma once

#include "common/sm90a_wgmma.h"
#include "hopper/halved_blocks.h"
#include "hopper/halved_queries.h"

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
#if DTYPE == DTYPE_FP32
    halve_queries(shared().queries[ring.stage(tile_turn)]);
#elif Q_IN_REGISTERS
    const int lane = MASK == MASK_NONE ? lane_index() : unhoisted_lane();
    const int row = first_row_of(consumer_) + warp_index() % 4 * kWarpRows + lane % 16;
    UNROLL for (int step = 0; step < kSteps; ++step) {
      const int column = first_column() + column_at(step) + lane / 16 * (kStepWidth / 2);
      queries_[step].part[kHigh] =
          gpu::load_matrices(shared().queries[ring.stage(tile_turn)].at(row, column));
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
    UNROLL for (int i = 0; i < kTerms * kSteps; ++i) {
      const int term = i / kSteps, step = i % kSteps;
      const int column = part_column(right_part(term), HEAD_DIM) + column_at(step);
      add_scores(scores, queries(tile_turn, step, left_part(term)),
                 keys + KeyPanels::offset(0, column), i);
    }
    sm90a::wgmma_commit();
  }

  template <int kLaterProducts>
  DEVICE void finish(Scores& scores, float key_unit) {
    sm90a::wgmma_wait<kLaterProducts>(scores);
    release_keys();
    exchange(scores);
    if constexpr (kParts == 1) return;
    UNROLL for (int i = 0; i < kKeys / 2; ++i) scores[i] *= query_units_[half_of(i)] * key_unit;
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

#if DTYPE == DTYPE_FP32
  DEVICE void halve_queries(QueryPanels& buffer) {
    const HalvedQueries halved(buffer, first_row_of(consumer_) + warp_index() % 4 * kWarpRows);
    UNROLL for (int half = 0; half < 2; ++half) query_units_[half] = halved.units[half];
#if Q_IN_REGISTERS
    UNROLL for (int step = 0; step < kSteps; ++step) queries_[step] = halved.steps[step];
    gpu::sync_warp();
#else
    halved.store(buffer);
    sm90a::wait_at(kFirstBarrier + consumer_, kWarpgroupThreads);
#endif
  }
#endif

  // Each writes where it last read, so one barrier a round is enough.
  DEVICE void exchange(Scores& scores) {
#if SHARE_SCORES
    constexpr int kVectors = kKeys / 8 / SHARE_SCORES;
    UNROLL for (int first = 0; first < kKeys / 2; first += 4 * kVectors, swapped_ ^= 1) {
      const int thread = gpu::thread_index() % kWarpgroupThreads, own = consumer_ ^ swapped_;
      UNROLL for (int i = 0; i < kVectors; ++i) {
        store_floats<4>(shared().half_scores[own][i][thread].at, scores + first + 4 * i);
      }
      sm90a::wait_at(kFirstBarrier + uniform(warp_index() % 4), 2 * kWarpSize);
      UNROLL for (int i = 0; i < kVectors; ++i) {
        float other[4];
        load_floats<4>(other, shared().half_scores[own ^ 1][i][thread].at);
        UNROLL for (int j = 0; j < 4; ++j) scores[first + 4 * i + j] += other[j];
      }
    }
#endif
  }

#if Q_IN_REGISTERS
  DEVICE Words<4> queries(unsigned, int step, int part) const { return queries_[step].part[part]; }
  Halved<8> queries_[kSteps];
#else
  DEVICE sm90a::Descriptor queries(unsigned tile_turn, int step, int part) const {
    return describe(shared().queries[tile_turn % Q_STAGES]) +
           (QueryPanels::offset(first_row_of(consumer_), 0) + first_column() * kFactorBytes) +
           QueryPanels::offset(0, part_column(part, HEAD_DIM) + column_at(step));
  }
#endif
  static constexpr int kFirstBarrier = 8;  // those below are for taking turns
  const int consumer_;
  unsigned turn_ = 0;
  int swapped_ = 0;
  float query_units_[2];
};

// P V. The scores' accumulators are already laid out as its left operand must be; in FP8 that is so
// for the order of keys that converter.h gives V. In fp32 each block is summed from zero, and joins
// the output by a rounding FMA that applies the block's unit.
class ValueProduct {
 public:
  DEVICE explicit ValueProduct(int consumer) : consumer_(consumer) {}

  DEVICE void take_probabilities(const Scores& p, float value_unit) {
    value_unit_ = value_unit;
#if FP8_QUERY
    UNROLL for (int word = 0; word < 4 * kSteps; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      weights_[word / 4].part[kHigh].at[word % 4] =
          sm90a::pack_e4m3(p[i], p[i + 1], p[i + 4], p[i + 5]);
    }
#else
    UNROLL for (int step = 0; step < kSteps; ++step) weights_[step] = Halved<8>(p + 8 * step);
#endif
  }

  DEVICE void await_values() { value_ring().await(turn_); }

  DEVICE void start(Output& output) {
    await_values();
    kParts == 1 ? sm90a::pin(output) : sm90a::forget(block_sum_);
    sm90a::wgmma_begin();
    UNROLL for (int i = 0; i < kTerms * kSteps; ++i) {
      const int term = i / kSteps, step = i % kSteps;
      add_output(sum(output), weights_[step].part[left_part(term)], values(step, right_part(term)),
                 kParts == 1 || i > 0);
    }
    sm90a::wgmma_commit();
  }

  DEVICE void finish(Output& output) {
    sm90a::wgmma_wait<0>(sum(output));
    release_values();
    if constexpr (kParts == 1) return;
    UNROLL for (int i = 0; i < OUTPUT_COLUMNS / 2; ++i) {
      output[i] = gpu::fma(block_sum_[i], value_unit_, output[i]);
    }
  }

  DEVICE void release_values() { value_ring().release(turn_++); }

 private:
  static constexpr int kSteps = kKeys / kStepWidth;

  DEVICE Output& sum(Output& output) { return kParts == 1 ? output : block_sum_; }

  DEVICE sm90a::Descriptor values(int step, int part) const {
    const int column = first_column_of(consumer_);
#if FP8_QUERY
    const auto& panels = shared().transposed_values;
    const unsigned key = turn_ % kValueStages * kKeys + kStepWidth * step;
    return describe(panels) + panels.offset(column, 0) +
           (key / panels.kWidth * panels.kPanelBytes + key % panels.kWidth);
#else
    return describe(value_buffer(turn_)) + ValuePanels::offset(0, column) +
           ValuePanels::offset(kStepWidth * step, part_column(part, V_HEAD_DIM));
#endif
  }

  const int consumer_;
  Halved<8> weights_[kSteps];
  unsigned turn_ = 0;
  Output block_sum_;
  float value_unit_;
};
