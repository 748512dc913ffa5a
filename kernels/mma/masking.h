// All that happens to the scores besides the softmax: cap, slope, mask and band, and dropout after
// it.
#pragma once

#include "common/dropout.h"
#include "mma/matrix.h"
#include "mma/steps.h"

// A lane's elements of the mask for one step, read straight into registers a step ahead.
class MaskReader {
 public:
  DEVICE MaskReader(const AttentionArgs& args, const Work& work)
      : aligned_(mask_is_aligned(args, alignof(Run))) {
    UNROLL for (int i = 0; i < kRows; ++i) rows_[i] = work.mask_row(args, block_row(i));
  }

  DEVICE void prefetch(const Sequence& sequence, int step_key) const {
    if (!is_wide(sequence, step_key)) return;
    for_each_run(step_key, [&](int i, int, int key) { gpu::prefetch(rows_[i] + key); });
  }

  DEVICE void fetch(const AttentionArgs& args, const Sequence& sequence, int step_key) {
    if (is_wide(sequence, step_key)) {
      for_each_run(step_key, [&](int i, int run, int key) {
        runs_[i][run] = *reinterpret_cast<const Run*>(rows_[i] + key);
      });
    } else {
      for_each_run(step_key, [&](int i, int run, int key) {
        runs_[i][run] = gather(args, sequence, rows_[i], key);
      });
    }
  }

  // The bias for the lane's score (i, j).
  DEVICE float bias(int i, int j) const {
    const unsigned* words = runs_[i][j / kRun].at;
#if MASK == MASK_BOOL
    return words[j % kRun / 4] & 0xffu << j % 4 * 8 ? 0.0f : minus_infinity();
#else
    return unpack<MaskElement>(words, j % kRun);
#endif
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(MaskElement);
  using Run = Words<kRun / kPerWord>;

  DEVICE static unsigned bits(unsigned char element) { return element; }
  DEVICE static unsigned bits(float element) { return gpu::to_bits(element); }
  DEVICE static unsigned bits(Half element) { return element.bits; }

  // Whether each run of the step can be read in one access.
  DEVICE bool is_wide(const Sequence& sequence, int step_key) const {
    return aligned_ && step_key + NBATCH_FA <= sequence.kv_len;
  }

  template <class Visit>
  DEVICE static void for_each_run(int step_key, Visit visit) {
    const int first = step_key + warp_first_key() + key_of(row_lane(), 0);
    UNROLL for (int run = 0; run < Scores::kColumns / kRun; ++run) {
      UNROLL for (int i = 0; i < kRows; ++i) visit(i, run, first + key_of(0, run * kRun));
    }
  }

  // Reads a run one element at a time, which suits any strides and alignment. A key past the end
  // reads the last key's element, and the band hides its score later.
  DEVICE static Run gather(const AttentionArgs& args, const Sequence& sequence,
                           const MaskElement* row, int key) {
    Run run{};
    gpu::compute_now(key);  // one run at a time, or a whole step's addresses would spill
    UNROLL for (int e = 0; e < kRun; ++e) {
      const unsigned nearest = lesser(key + e, sequence.kv_len - 1);
      const unsigned value = bits(row[nearest * args.mask_strides.key]);
      run.at[e / kPerWord] |= value << e % kPerWord * (32 / kPerWord);
    }
    UNROLL for (unsigned& word : run.at) gpu::compute_now(word);
    return run;
  }

  bool aligned_;
  const MaskElement* rows_[kRows];
  Run runs_[kRows][Scores::kColumns / kRun];
};

// ALiBi's slopes for a lane's rows.
class Slopes {
 public:
  DEVICE void start(const AttentionArgs& args, const Work& work) {
    UNROLL for (int i = 0; i < kRows; ++i) {
      const Query query = work.nearest_query(block_row(i));
      slope_[i] = alibi_slope(args, work.batch, work.query_head(warp_head()) + query.head);
      offset_[i] =
          warp_first_key() + key_of(row_lane(), 0) - work.sequence(args).diagonal_key(query.row);
    }
  }

  DEVICE float apply(float score, int i, int j, int step_key) const {
    return Scoring::sloped(score, slope_[i], float(step_key + offset_[i]) + key_of(0, j));
  }

 private:
  float slope_[kRows];
  int offset_[kRows];  // from the row's diagonal to the lane's first key of a step at key 0
};

class Masking {
 public:
  DEVICE Masking(const AttentionArgs& args, const Work& work) : reader_(args, work) {}

  DEVICE void prefetch(const AttentionArgs& args, const Work& work) const {
    if (MASK != MASK_NONE) reader_.prefetch(work.sequence(args), work.keys.begin);
  }

  DEVICE void start(const AttentionArgs& args, const Work& work, Steps& steps) {
    const int first = work.nearest_query(warp_first_row()).row;
    const int last = work.nearest_query(warp_first_row() + kRowTiles * 16 - 1).row;
    seen_by_all_ = work.sequence(args).keys_seen_by_all(first, last).within(work.keys);
    if (WITH_ALIBI) slopes_.start(args, work);
    fetch(args, work, steps, work.keys.begin);
  }

  // Turns a step's products into scores, which may still lack Scoring::deferred_scale.
  // `steps` has just given `next_key`, whose mask is fetched.
  DEVICE void apply(const AttentionArgs& args, const Work& work, const Scoring& scoring,
                    Scores& scores, int step_key, Steps& steps, int next_key) {
    for_each_score(scores, [&](float product, int i, int j) {
      const float score = scoring.deferred_score(product);
      return WITH_ALIBI ? slopes_.apply(score, i, j, step_key) : score;
    });
    if (steps.skips() ? is_fetched_ : MASK != MASK_NONE) {
      for_each_score(scores, [&](float score, int i, int j) {
        return Scoring::masked(score, reader_.bias(i, j));
      });
    }
    if (!work.one_step && next_key < work.keys.end) fetch(args, work, steps, next_key);
    const int first = step_key + warp_first_key();
    if (first < seen_by_all_.begin) hide_beyond_edge<true>(args, work, scores, first);
    if (first + kKeyTiles * 16 > seen_by_all_.end) {
      hide_beyond_edge<false>(args, work, scores, first);
    }
  }

 private:
  template <class Change>
  DEVICE static void for_each_score(Scores& scores, Change change) {
    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int j = 0; j < Scores::kColumns; ++j) scores(i, j) = change(scores(i, j), i, j);
    }
  }

  DEVICE void fetch(const AttentionArgs& args, const Work& work, Steps& steps, int step_key) {
    is_fetched_ = steps.is_masked(step_key);
    if (is_fetched_) reader_.fetch(args, work.sequence(args), step_key);
  }

  // Hides the scores before each row's first key (kLeft), or after its last.
  template <bool kLeft>
  DEVICE static void hide_beyond_edge(const AttentionArgs& args, const Work& work, Scores& scores,
                                      int warp_key) {
    UNROLL for (int i = 0; i < kRows; ++i) {
      const KeyRange seen =
          work.sequence(args).keys_seen_by(work.nearest_query(block_row(i)).row).within(work.keys);
      const int edge =
          (kLeft ? seen.begin : greater(seen.end, 0)) - warp_key - key_of(row_lane(), 0);
      UNROLL for (int j = 0; j < Scores::kColumns; ++j) {
        if (kLeft ? key_of(0, j) < edge : key_of(0, j) >= edge) scores(i, j) = minus_infinity();
      }
    }
  }

  MaskReader reader_;
  bool is_fetched_;  // else the mask changes nothing in the coming step
  Slopes slopes_;
  KeyRange seen_by_all_;  // the keys that every row of the warp sees
};

DEVICE void drop_weights(const Work& work, const Dropout& dropout, Scores& weights, int step_key) {
  if constexpr (!WITH_DROPOUT) return;
  const unsigned lane_key = step_key + warp_first_key() + key_of(row_lane(), 0);
  UNROLL for (int i = 0; i < kRows; ++i) {
    const Query query = work.query(block_row(i));
    const unsigned row_word =
        dropout.of_row(work.batch, work.query_head(warp_head()) + query.head, query.row);
    UNROLL for (int j = 0; j < Scores::kColumns; ++j) {
      weights(i, j) =
          dropout.apply(weights(i, j), row_word, dropout.of_key(lane_key + key_of(0, j)));
    }
  }
}
