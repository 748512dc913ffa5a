// A warp's 16 rows of Q in fp32, as scaled fp16 parts in the layout of wgmma's left operand.
#pragma once

#include "hopper/layout.h"

class HalvedQueries {
 public:
  static constexpr int kSteps = ceil_div(HEAD_DIM, kStepWidth);

  DEVICE HalvedQueries(QueryPanels& buffer, int first_row)
      : first_row_(first_row), lane_(unhoisted_lane()) {
    float values[kSteps][8], largest[2] = {};
    UNROLL for (int i = 0; i < 8 * kSteps; i += 2) {
      const unsigned row = first_row + lane_ / 4 + 8 * half_of(i),
                     column = column_of(i) + (lane_ & 2) * 2;
      const auto* chunk = reinterpret_cast<const float*>(landed_queries(buffer).at(row, column));
      load_floats<2>(&values[i / 8][i % 8], chunk + lane_ % 2 * 2);
    }
    UNROLL for (int i = 0; i < 8 * kSteps; ++i) {
      largest[half_of(i)] = gpu::max(largest[half_of(i)], gpu::abs(values[i / 8][i % 8]));
    }
    const Scaling scalings[] = {Scaling(row_max(largest[0])), Scaling(row_max(largest[1]))};
    UNROLL for (int half = 0; half < 2; ++half) units[half] = scalings[half].inverse;
    UNROLL for (int step = 0; step < kSteps; ++step) {
      UNROLL for (int i = 0; i < 8; ++i) values[step][i] *= scalings[half_of(i)].factor;
      steps[step] = Halved<8>(values[step]);
    }
  }

  // Writes the parts over the rows that they were made from.
  DEVICE void store(QueryPanels& buffer) const {
    gpu::sync_warp();
    UNROLL for (int i = 0; i < kSteps * kParts; ++i) {
      const int step = i / kParts, part = i % kParts;
      const int column = part_column(part, HEAD_DIM) + step * kStepWidth + lane_ / 16 * 8;
      sm90a::store_matrices(buffer.at(first_row_ + lane_ % 16, column), steps[step].part[part]);
    }
    sm90a::fence_before_async();
  }

  Halved<8> steps[kSteps];
  float units[2];  // of the thread's two rows

 private:
  const unsigned first_row_, lane_;
};
