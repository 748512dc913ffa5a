// Divides the output by the softmax's sums and writes it; or, for a part of a split tile, leaves
// both as a Partial.
#pragma once

#include "common/row_end.h"
#include "hopper/dense_schedule.h"
#include "hopper/ragged_workspace.h"
#include "hopper/softmax.h"

class Epilogue {
 public:
  DEVICE Epilogue(const AttentionArgs& args, const Share& share, int consumer, const Output& output)
      : args_(args), share_(share), first_column_(first_column_of(consumer)), output_(output) {}

  DEVICE void write(const sm90a::TensorMap& map, const RowTotals& totals) {
    const Tile& tile = share_.tile();
    const int rows_left = tile.row_count(args_) - share_.warp_row;
    if (share_.warp_row < 0 || rows_left <= 0) return;
    const bool is_part = kSplitsTiles && tile.splits > 1;
    UNROLL for (int half = 0; half < 2; ++half) {
      float sum = totals.lane_sum[half];
      sum += gpu::shuffle_xor(sum, 1);
      sum += gpu::shuffle_xor(sum, 2);
      factor_[half] = FP8_KEYS ? tile.descales.output / kWeightGain : 1;
      if (!is_part) {
        end_row(half, totals.maximum[half], sum);
      } else if (exists(half)) {
        write_partial(half, totals.maximum[half], sum);
      }
    }
    if (is_part) return;
    // TMA would write the rows that follow a sequence too.
    if (STAGED_OUTPUT && (!RAGGED_BATCH || rows_left >= kWarpRows)) return stage_rows(map);
    UNROLL for (int half = 0; half < 2; ++half) write_row(half);
  }

 private:
  DEVICE bool exists(int half) const {
    return share_.warp_row + lane_row(half) < share_.tile().row_count(args_);
  }
  DEVICE bool leads_row() const { return lane_column() == 0 && first_column_ == 0; }
  DEVICE int columns() const {
    return V_HEAD_DIM == kValueColumns ? OUTPUT_COLUMNS
                                       : lesser(V_HEAD_DIM - first_column_, OUTPUT_COLUMNS);
  }

  DEVICE void end_row(int half, float maximum, float sum) {
    const Query query = share_.query(half);
    const RowEnd end(args_, query.head, maximum, sum);
    factor_[half] *= end.factor();
    if (args_.lse && leads_row() && exists(half)) {
      args_.lse[share_.sequence(args_).flat_row(args_, query.head, query.row)] = end.log_sum_exp();
    }
  }

  DEVICE void write_partial(int half, float maximum, float sum) const {
    const Tile& tile = share_.tile();
    const int index = tile.first_partial + (share_.warp_row + lane_row(half)) * tile.splits;
    Partial* partials =
        RAGGED_BATCH ? RaggedWorkspace::of(args_).partials(args_) : dense_partials(args_);
    Partial& partial = partials[index + tile.split];
    if (leads_row()) partial.reference = maximum, partial.sum = sum;
    UNROLL for (int column = 0; column < OUTPUT_COLUMNS; column += 16) {
      float chunk[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const int accumulator = column / 2 + i / 2 * 4 + 2 * half + i % 2;
        chunk[i] = accumulator < OUTPUT_COLUMNS / 2 ? output_[accumulator] * factor_[half] : 0;
      }
      if (column >= columns()) break;
      store_floats<4>(partial.output[(first_column_ + column) / 4 + lane_index() % 4], chunk);
    }
  }

  DEVICE void write_row(int half) const {
    const Query query = share_.query(half);
    Element* target =
        static_cast<Element*>(args_.output) + first_column_ +
        share_.sequence(args_).row_offset(args_.output_strides, query.head, query.row);
#if DTYPE == DTYPE_FP32
    UNROLL for (int i = 2 * half; i < OUTPUT_COLUMNS / 2; i += 4) {
      const float pair[] = {output_[i] * factor_[half], output_[i + 1] * factor_[half]};
      if (exists(half)) store_floats<2>(target + lane_column() + column_of(i), pair);
    }
#else
    store_row<OUTPUT_COLUMNS>(
        target, exists(half), half, [&](int word) { return output_word(word); }, columns());
#endif
  }

  // Normalises accumulators 2 * word and 2 * word + 1, and packs them into one word.
  DEVICE unsigned output_word(int word) const {
    if (word >= OUTPUT_COLUMNS / 4) return 0;
    const float factor = factor_[word % 2];
    return gpu::pack(output_[2 * word] * factor, output_[2 * word + 1] * factor, Half{});
  }

  // Writes a warp's rows to its own buffer in shared memory, which TMA empties in the background.
  DEVICE void stage_rows(const sm90a::TensorMap& map) const {
#if STAGED_OUTPUT
    OutputPanels& staged = shared().outputs[consumer_warp()];
    UNROLL for (int first = 0; first < V_HEAD_DIM; first += kStagedColumns) {
      const int end = lesser(first + kStagedColumns, V_HEAD_DIM);
      sm90a::wait_for_store_reads();
      gpu::sync_warp();
      UNROLL for (int column = first; column < end; column += 16) {
        Words<4> words;
        UNROLL for (int i = 0; i < 4; ++i) words.at[i] = output_word(column / 4 + i);
        sm90a::store_matrices(staged.at(lane_index() % 16, column - first + lane_index() / 16 * 8),
                              words);
      }
      sm90a::fence_before_async();
      gpu::sync_warp();
      sm90a::Corner corner = share_.tile().row_corner(share_.warp_row);
      UNROLL for (corner.column = first; corner.column < end; corner.column += staged.kWidth) {
        map.store(corner, staged.bytes + staged.offset(0, corner.column - first));
      }
    }
#endif
  }

  const AttentionArgs& args_;
  const Share& share_;
  const int first_column_;
  const Output& output_;
  float factor_[2];
};
