// Attention for many query rows. A task is a tile of TILE_Q rows, one in each lane of its vectors.
#pragma once

#include "mask_summary.h"
#include "paths.h"
#include "products.h"
#include "softmax.h"

namespace cpu_attention {
namespace {

static_assert(TILE_Q % 16 == 0);

// The rows of one task, and the keys that they see.
struct TileRows {
  TileRows(const AttentionArgs& args, const Task& task)
      : head(args, task.sequence, task.kv_head),
        count(head.find_rows(task.first_row, TILE_Q, rows)),
        visible(visible_to_any(rows, count)) {}

  KeyRange block_from(int key) const { return visible.within({key, key + NBATCH_FA}); }

  const Head head;
  Row rows[TILE_Q];
  const int count;
  const KeyRange visible;
};

class Tile {
 public:
  Tile(const AttentionArgs& args, const MaskSummary& mask, const Schedule& schedule, long long task)
      : args_(args),
        mask_(mask),
        schedule_(schedule),
        task_(task),
        own_(args, schedule[task]),
        vectors_(ceil_div(own_.count, kLanes)) {}

  void attend() {
    for (int vector = 0; vector < vectors_; ++vector) start(vector);
    for (const Pass pass : {Pass::kWeighing, Pass::kLowest}) {
      if (!choose_groups(pass)) break;
      for (Visit next = visit_from(own_.visible.begin, pass); !next.keys.empty();) {
        const Visit visit = next;
        block_.load(own_.head, visit.keys);
        next = visit_from(visit.next_key, pass);
        look_ahead(next);
        prefetcher_.spread_over(visit.steps * (visit.keys.count() + V_HEAD_DIM) / TILES);
        for (int group = 0; group < groups(); ++group) step(group, visit.sights[group], visit.keys);
      }
    }
    for (int vector = 0; vector < vectors_; ++vector) finish(vector);
  }

 private:
  static constexpr int kVectors = TILE_Q / kLanes;
  // A step takes a group of Q_VECTORS vectors of rows.
  static constexpr int kGroups = ceil_div(kVectors, Q_VECTORS);

  // A block of keys, and what each group sees of it.
  struct Visit {
    KeyRange keys;
    int next_key, steps;
    bool needs_mask;
    Sight sights[kGroups];
  };

  int groups() const { return ceil_div(vectors_, Q_VECTORS); }
  int vectors_of(int group) const { return min(Q_VECTORS, vectors_ - group * Q_VECTORS); }

  // Returns whether any takes part.
  bool choose_groups(Pass pass) {
    bool any = false;
    for (bool& takes_part : takes_part_) takes_part = false;
    for (int vector = 0; vector < vectors_; ++vector) {
      if (pass == Pass::kWeighing || needs_lowest(softmax_[vector])) {
        any = takes_part_[vector / Q_VECTORS] = true;
      }
    }
    return any;
  }

  // The first block from `key` on that this pass has work in; it has no keys if there is none.
  Visit visit_from(int key, Pass pass) const {
    for (; key < own_.visible.end; key += NBATCH_FA) {
      Visit visit{{0, 0}, key + NBATCH_FA, 0, false, {}};
      for (int group = 0; group < groups(); ++group) {
        if (!takes_part_[group]) continue;
        const Row* rows = rows_of(group * Q_VECTORS);
        const int count = vectors_of(group) * kLanes;
        const Sight sight = mask_.sight(sequence(), rows, count,
                                        visible_to_any(rows, count).within(own_.block_from(key)));
        if (sight.keys.empty() || sight.pass() != pass) continue;
        visit.sights[group] = sight;
        visit.keys = visit.keys.joined(sight.keys);
        visit.needs_mask |= sight.needs_mask();
        ++visit.steps;
      }
      if (visit.needs_mask && mask_.wants_trimming()) {
        visit.keys = trim_hidden(args_, sequence(), own_.rows, own_.count, visit.keys);
      }
      if (!visit.keys.empty()) return visit;
    }
    return {};
  }

  // Attends a group of rows to the block of keys that is loaded.
  void step(int group, Sight sight, KeyRange loaded) {
    const int vector = group * Q_VECTORS, vectors = vectors_of(group);
    const KeyRange seen = sight.keys.within(loaded);
    if (seen.empty()) return;
    const int first = (seen.begin - loaded.begin) / TILES * TILES;
    const KeyRange keys{loaded.begin + first, seen.end};
    const int count = round_up(keys.count(), TILES);

    Floats shrink[Q_VECTORS];
    with_constant(vectors, [&](auto width) {
      multiply_keys<width>(block_.keys_from(first), count, queries_ + vector,
                           own_.head.scoring().factor(), scores_, prefetcher_);
    });
    for (int v = 0; v < vectors; ++v) {
      if (SOFTCAP) apply_cap(scores_[v], count);
      if (WITH_ALIBI) apply_slopes(scores_[v], vector + v, keys.begin, count);
      if (sight.needs_mask()) apply_mask(scores_[v], rows_of(vector + v), keys);
      apply_band(scores_[v], vector + v, seen, keys.begin, count);
      shrink[v] = to_weights(scores_[v], vector + v, keys.begin, count);
    }
    with_constant(vectors, [&](auto width) {
      multiply_values<width>(block_.values_from(first), count, scores_, shrink, outputs_ + vector,
                             prefetcher_);
    });
  }

  // Lists what to prefetch during this block: the next block or, during the last, this task's
  // output and the next task's first inputs.
  void look_ahead(const Visit& visit) {
    prefetcher_.clear();
    if (!visit.keys.empty()) return list_block(own_, visit.keys, visit.needs_mask);
    prefetcher_.add(own_.count, V_HEAD_DIM, [&](int row) { return own_.rows[row].output; });
    if (task_ + 1 == schedule_.tasks) return;
    const TileRows next(args_, schedule_[task_ + 1]);
    prefetcher_.add(next.count, HEAD_DIM, [&](int row) { return next.rows[row].query; });
    list_block(next, next.block_from(next.visible.begin), MASK != MASK_NONE);
  }

  void list_block(const TileRows& tile, KeyRange keys, bool with_mask) {
    if (keys.empty()) return;
    const Head& head = tile.head;
    prefetcher_.add(keys.count(), HEAD_DIM, [&](int n) { return head.key(keys.begin + n); });
    if (!LATENT_VALUES) {
      prefetcher_.add(keys.count(), V_HEAD_DIM, [&](int n) { return head.value(keys.begin + n); });
    }
    if (!with_mask || args_.mask_strides.key != 1) return;
    const int rows = distinct_mask_rows(args_, head.sequence(), tile.count);
    prefetcher_.add(rows, keys.count(), [&](int row) { return tile.rows[row].mask + keys.begin; });
  }

  void start(int vector) {
    const Row* rows = rows_of(vector);
    for (int i = 0; i < kKeyVectors; ++i) {
      Floats square[kLanes];
      UNROLLED for (int n = 0; n < kLanes; ++n) square[n] = load_factors(rows[n].query, i);
      transpose(square);
      UNROLLED for (int n = 0; n < kLanes; ++n) queries_[vector][i * kLanes + n] = square[n];
    }
    if (WITH_SINKS) softmax_[vector].sum = broadcast(1);
    // A plain loop would become a memset, whose start costs a short sequence 3% of its time.
    for (int i = 0; i < kValueVectors; ++i) {
      UNROLLED for (int n = 0; n < kLanes; ++n) outputs_[vector][i * kLanes + n] = Floats{};
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      begins_[vector][lane] = rows[lane].visible.begin;
      ends_[vector][lane] = rows[lane].visible.end;
      dropout_words_[vector][lane] = rows[lane].dropout_word;
      if (WITH_ALIBI) slopes_[vector][lane] = rows[lane].slope;
      if (WITH_ALIBI) diagonals_[vector][lane] = rows[lane].diagonal;
      if (WITH_SINKS) softmax_[vector].largest[lane] = args_.sinks[rows[lane].head];
    }
  }

  void apply_cap(Floats* scores, int count) const {
    const Scoring scoring(args_);
    for (int key = 0; key < count; ++key) scores[key] = scoring.capped(scores[key]);
  }

  void apply_slopes(Floats* scores, int vector, int first_key, int count) const {
    for (int key = 0; key < count; ++key) {
      const Floats offsets = __builtin_convertvector(first_key + key - diagonals_[vector], Floats);
      scores[key] = Scoring::sloped(scores[key], slopes_[vector], offsets);
    }
  }

  void apply_mask(Floats* scores, const Row* rows, KeyRange keys) const {
    const bool shared = distinct_mask_rows(args_, sequence(), kLanes) == 1;
    for (int key = keys.begin; key < keys.end; key += kLanes, scores += kLanes) {
      if (shared) {
        const Floats bias = load_bias(args_, sequence(), rows[0], key);
        for (int n = 0; n < kLanes; ++n) scores[n] = Scoring::masked(scores[n], broadcast(bias[n]));
      } else {
        Floats square[kLanes];
        UNROLLED for (int n = 0; n < kLanes; ++n) {
          square[n] = load_bias(args_, sequence(), rows[n], key);
        }
        transpose(square);
        UNROLLED for (int n = 0; n < kLanes; ++n) scores[n] = Scoring::masked(scores[n], square[n]);
      }
    }
  }

  // Hides the scores outside the band, and those around `seen`, which only fill a register tile.
  void apply_band(Floats* scores, int vector, KeyRange seen, int first_key, int count) const {
    const Ints begins = max(begins_[vector], Ints{} + seen.begin) - first_key;
    const Ints ends = min(ends_[vector], Ints{} + seen.end) - first_key;
    const Floats hidden = broadcast(-kInfinity);
    for (int key = 0; key < min(begins[kLanes - 1], count); ++key) {
      scores[key] = key < begins ? hidden : scores[key];
    }
    for (int key = max(ends[0], 0); key < count; ++key) {
      scores[key] = key < ends ? scores[key] : hidden;
    }
  }

  // Turns scores into weights, packed as factors, and returns how much the output must shrink.
  Floats to_weights(Floats* scores, int vector, int first_key, int count) {
    Softmax& softmax = softmax_[vector];
    const Dropout dropout(args_);
    Floats even = scores[0], odd = scores[1];
    for (int key = 2; key < count; key += 2) {
      even = max(scores[key], even);
      odd = max(scores[key + 1], odd);
    }
    const Floats shrink = softmax.raise(max(even, odd)), origin = softmax.origin();
    Floats sum = {};
    for (int step = 0; step < count / kPerFactor; ++step) {
      Floats weights[kPerFactor];
      UNROLLED for (int part = 0; part < kPerFactor; ++part) {
        const int key = step * kPerFactor + part;
        const Floats weight = exp(scores[key] - origin);
        const Bits key_word = Bits{} + dropout.of_key(unsigned(first_key + key));
        weights[part] = dropout.apply(weight, dropout_words_[vector], key_word);
        sum += weight;
      }
      scores[step] = to_factors(weights);
    }
    softmax.sum += sum;
    return shrink;
  }

  // The rows that repeat the last real one write its result again.
  void finish(int vector) const {
    const Row* rows = rows_of(vector);
    const Floats normaliser = softmax_[vector].normaliser() * own_.head.output_gain();
    for (int i = 0; i < kValueVectors; ++i) {
      Floats square[kLanes];
      UNROLLED for (int n = 0; n < kLanes; ++n) {
        square[n] = outputs_[vector][i * kLanes + n] * normaliser;
      }
      transpose(square);
      UNROLLED for (int n = 0; n < kLanes; ++n) store_output(rows[n].output, i, square[n]);
    }
    if (!args_.lse) return;
    for (int lane = 0; lane < kLanes; ++lane) *rows[lane].lse = softmax_[vector].log_sum_exp(lane);
  }

  const Sequence& sequence() const { return own_.head.sequence(); }
  const Row* rows_of(int vector) const { return own_.rows + vector * kLanes; }

  const AttentionArgs& args_;
  const MaskSummary& mask_;
  const Schedule& schedule_;
  const long long task_;
  const TileRows own_;
  const int vectors_;
  bool takes_part_[kGroups];  // in this pass
  Ints begins_[kVectors], ends_[kVectors], diagonals_[kVectors];
  Floats slopes_[kVectors];
  Bits dropout_words_[kVectors];
  Softmax softmax_[kVectors];
  QueryColumns queries_[kVectors];
  OutputColumns outputs_[kVectors];
  ScoreColumns scores_[Q_VECTORS];
  Block block_;
  Prefetcher prefetcher_;
};

// The sequences of a batch that are computed in tiles.
class Tiles {
 public:
  Tiles(const AttentionArgs& args, const MaskSummary& mask, int threads)
      : args_(args),
        mask_(mask),
        schedule_(args, PathCutter{args, Path::kTiles, TILE_Q}, threads),
        queue_(schedule_.tasks, threads, Schedule::kEven && !mask.hides_cells()) {}

  long long tasks() const { return schedule_.tasks; }

  // Every thread calls it.
  NOT_INLINED void attend() {
    queue_.drain<Tile>([&](long long task, Room<Tile>& room) {
      room.make(0, args_, mask_, schedule_, task).attend();
    });
  }

 private:
  const AttentionArgs& args_;
  const MaskSummary& mask_;
  const Schedule schedule_;
  TaskQueue queue_;
};

}  // namespace
}  // namespace cpu_attention
