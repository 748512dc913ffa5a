// Divides the output by the softmax's sums and writes it.
#pragma once

#include "common/row_end.h"
#include "hopper/softmax.h"

// Normalises accumulators 2 * word and 2 * word + 1, and packs them into one word.
DEVICE unsigned output_word(const Output& output, const float (&inverse)[2], int word) {
  if (word >= V_HEAD_DIM / 4) return 0;
  const float factor = inverse[word % 2];
  return gpu::pack(output[2 * word] * factor, output[2 * word + 1] * factor, Element{});
}

#if STAGED_OUTPUT
// Writes a warp's rows to its own buffer in shared memory, which TMA empties in the background.
DEVICE void store_rows(const AttentionArgs&, const sm90a::TensorMap& map, const Share& share,
                       const Output& output, const float (&inverse)[2]) {
  OutputPanels& staged = shared().outputs[uniform(warp_index()) - 4];
  sm90a::wait_for_store_reads();
  gpu::sync_warp();
  UNROLL for (int column = 0; column < V_HEAD_DIM; column += 16) {
    Words<4> words;
    UNROLL for (int i = 0; i < 4; ++i) words.at[i] = output_word(output, inverse, column / 4 + i);
    sm90a::store_matrices(staged.at(lane_index() % 16, column + lane_index() / 16 * 8), words);
  }
  sm90a::fence_before_async();
  gpu::sync_warp();
  sm90a::Corner corner = share.tile().row_corner(share.warp_row);
  UNROLL for (; corner.column < V_HEAD_DIM; corner.column += staged.kWidth) {
    map.store(corner, staged.bytes + staged.offset(0, corner.column));
  }
}
#else
DEVICE void store_rows(const AttentionArgs& args, const sm90a::TensorMap&, const Share& share,
                       const Output& output, const float (&inverse)[2]) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = share.warp_row + lane_row(half);
    Element* target = static_cast<Element*>(args.output) +
                      share.sequence(args).row_offset(args.output_strides, share.tile().head, row);
    store_row<V_HEAD_DIM>(target, row < share.sequence(args).q_len, half,
                          [&](int word) { return output_word(output, inverse, word); });
  }
}
#endif

DEVICE void write_result(const AttentionArgs& args, const sm90a::TensorMap& map, const Share& share,
                         const Output& output, const RowTotals& totals) {
  if (share.warp_row < 0 || share.warp_row >= share.sequence(args).q_len) return;
  float inverse[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    float sum = totals.lane_sum[half];
    sum += gpu::shuffle_xor(sum, 1);
    sum += gpu::shuffle_xor(sum, 2);
    const RowEnd end(args, share.tile().head, totals.maximum[half], sum);
    inverse[half] = end.factor();
    const int row = share.warp_row + lane_row(half);
    if (args.lse && lane_column() == 0 && row < share.sequence(args).q_len) {
      args.lse[share.sequence(args).flat_row(args, share.tile().head, row)] = end.log_sum_exp();
    }
  }
  store_rows(args, map, share, output, inverse);
}
