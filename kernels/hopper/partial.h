// What a part of a split tile leaves for each of its rows, and how a kernel afterwards joins them.
#pragma once

#include "common/row_end.h"
#include "hopper/tile.h"

// One row's result over some of its keys. The output and `sum` are in units of exp(reference).
// The output keeps the order of a consumer's registers: a chunk has two pairs of columns, 8 apart.
struct alignas(16) Partial {
  static constexpr int kChunks = round_up(V_HEAD_DIM, 16) / 4;
  DEVICE static int column(int chunk, int pair) {
    return chunk / 4 * 16 + chunk % 4 * 2 + pair * 8;
  }

  float output[kChunks][4];
  float reference, sum;
};

constexpr int kMergeWarps = 8;

// kLanes adjacent lanes call this, and add the row's parts in a fixed order.
template <int kLanes>
DEVICE void merge_row(const AttentionArgs& args, const Sequence& sequence, Query query,
                      const Partial* parts, int splits) {
  const auto [head, row] = query;
  const int lane = lane_index() % kLanes;

  // Every lane keeps the running totals itself, so that all its loads are in flight together.
  constexpr int kPasses = ceil_div(Partial::kChunks, kLanes);
  float top = minus_infinity(), sum = 0, output[kPasses][4] = {};
#pragma unroll(kPasses > 2 ? 2 : 4)
  for (int split = 0; split < splits; ++split) {
    const Partial& part = parts[split];
    const float higher = gpu::max(top, part.reference);
    const float kept = relative_weight(top, higher),
                added = relative_weight(part.reference, higher);
    top = higher;
    sum = kept * sum + added * part.sum;
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      float values[4];
      load_floats<4>(values, part.output[lesser(pass * kLanes + lane, Partial::kChunks - 1)]);
      UNROLL for (int i = 0; i < 4; ++i) output[pass][i] =
          kept * output[pass][i] + added * values[i];
    }
  }

  const RowEnd end(args, head, top, sum);
  if (args.lse && lane == 0) args.lse[sequence.flat_row(args, head, row)] = end.log_sum_exp();
  Element* target =
      static_cast<Element*>(args.output) + sequence.row_offset(args.output_strides, head, row);
  UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    UNROLL for (float& value : output[pass]) value *= end.factor();
    UNROLL for (int pair = 0; pair < 2; ++pair) {
      const int column = Partial::column(pass * kLanes + lane, pair);
      if (column < V_HEAD_DIM) store_floats<2>(target + column, output[pass] + 2 * pair);
    }
  }
}
