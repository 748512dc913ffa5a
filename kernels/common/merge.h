// Joins attention over disjoint ranges of keys, which separate blocks left in the workspace.
#pragma once

#include "common/row_end.h"

// The workspace of a launch that splits the keys. It holds V_HEAD_DIM floats of unnormalised output
// for each row (numbered by Sequence::flat_row) and split, followed by a Weight for each.
struct Partials {
  // The output and `sum` are in units of exp(reference). The two stay apart because a
  // log-sum-exp beside a very low bias would round the sum away.
  struct alignas(8) Weight {
    float reference;  // -inf, with a sum and an output of 0, where the split saw no key
    float sum;
  };

  DEVICE Partials(const AttentionArgs& args, int splits)
      : splits(splits),
        outputs(static_cast<float*>(args.workspace)),
        weights(reinterpret_cast<Weight*>(outputs + row_count(args) * splits * V_HEAD_DIM)) {}

  DEVICE static long long row_count(const AttentionArgs& args) {
    return 1LL * args.batch * args.heads * args.q_len;
  }
  DEVICE float* output(long long row, int split) const {
    return outputs + (row * splits + split) * V_HEAD_DIM;
  }
  DEVICE Weight& weight(long long row, int split) const { return weights[row * splits + split]; }

  int splits;
  float* outputs;
  Weight* weights;
};

constexpr int kMergeThreads = 128;  // as in tuner/families/splits.py

// The body of a merging kernel with kThreads a block. `lanes` adjacent threads, a power of two up
// to 32, share four columns of one row and take its splits in turn, so the grid needs
// rows * V_HEAD_DIM / 4 * lanes threads. The sums have a fixed order, so results repeat.
template <int kThreads>
DEVICE void merge_splits(const AttentionArgs& args, int splits, int lanes) {
  constexpr int kQuads = V_HEAD_DIM / 4, kBatch = 4;
  const Partials partials(args, splits);
  const unsigned thread = gpu::block_x() * kThreads + gpu::thread_index();
  const unsigned rows = Partials::row_count(args), quad = thread / lanes;
  const unsigned row = lesser(quad / kQuads, rows - 1), column = quad % kQuads * 4;
  const unsigned head = row / args.q_len;
  const Sequence sequence = Sequence::dense(args, head / args.heads);
  Element* target =
      static_cast<Element*>(args.output) + column +
      sequence.row_offset(args.output_strides, int(head % args.heads), int(row % args.q_len));
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();

  float top = minus_infinity(), sum = 0, output[4] = {};
  auto join = [&](float reference, float other_sum, const float* other) {
    const float higher = gpu::max(top, reference);
    const float ours = relative_weight(top, higher), theirs = relative_weight(reference, higher);
    top = higher;
    sum = sum * ours + other_sum * theirs;
    UNROLL for (int i = 0; i < 4; ++i) output[i] = output[i] * ours + other[i] * theirs;
  };
  for (int first = thread % lanes; first < splits; first += kBatch * lanes) {
    Partials::Weight weights[kBatch];
    float parts[kBatch][4];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const int split = lesser(first + i * lanes, splits - 1);
      weights[i] = partials.weight(row, split);
      load_floats<4>(parts[i], partials.output(row, split) + column);
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i * lanes < splits) join(weights[i].reference, weights[i].sum, parts[i]);
    }
  }
  for (int distance = 1; distance < lanes; distance *= 2) {
    float other[4];
    UNROLL for (int i = 0; i < 4; ++i) other[i] = gpu::shuffle_xor(output[i], distance);
    const float reference = gpu::shuffle_xor(top, distance);
    join(reference, gpu::shuffle_xor(sum, distance), other);
  }

  if (thread % lanes != 0 || quad / kQuads >= rows) return;
  const RowEnd end(args, head % args.heads, top, sum);
  UNROLL for (int i = 0; i < 4; ++i) output[i] *= end.factor();
  store_floats<4>(target, output);
  if (args.lse && column == 0) args.lse[row] = end.log_sum_exp();
}
