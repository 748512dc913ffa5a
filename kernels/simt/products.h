// Q K^T and P V as outer products on register tiles, four terms of the sum at a time. Both loops
// are unrolled by LOOP_DEPTH terms. More hides shared memory's latency, but costs registers.
#pragma once

#include "simt/pipeline.h"

DEVICE void multiply_four_columns(Scores& scores, const Shared& shared, int query_column,
                                  const Slice& keys, int key_column) {
  float query[kRows][4];
  UNROLL for (int i = 0; i < kRows; ++i) {
    load_floats<4>(query[i], &shared.query[row_of(i)][query_column]);
  }
  UNROLL for (int j = 0; j < kKeys; ++j) {
    float key[4];
    load_floats<4>(key, &keys[j * ROW_LANES + row_lane()][key_column]);
    UNROLL for (int d = 0; d < 4; ++d) {
      UNROLL for (int i = 0; i < kRows; ++i) {
        scores[i][j] = gpu::fma(query[i][d], key[d], scores[i][j]);
      }
    }
  }
}

// scores += Q K^T
template <int kSlice = 0>
DEVICE void multiply(Scores& scores, const Shared& shared, Pipeline& pipeline, int first_key) {
  constexpr int kFirstColumn = kSlice * kSliceWidth;
  constexpr int kWidth = lesser(kSliceWidth, HEAD_DIM - kFirstColumn);
  constexpr int kDepth = kWidth % LOOP_DEPTH ? 8 : LOOP_DEPTH;
  const Slice& keys = pipeline.wait_for_keys(kSlice, first_key);
  NO_UNROLL for (int column = 0; column < kWidth; column += kDepth) {
    UNROLL for (int d = 0; d < kDepth; d += 4) {
      multiply_four_columns(scores, shared, kFirstColumn + column + d, keys, column + d);
    }
  }
  if constexpr (kSlice + 1 < kKeySlices) multiply<kSlice + 1>(scores, shared, pipeline, first_key);
}

// A thread needs all of its rows' weights. The barrier before V's first slice publishes them.
DEVICE void share_weights(const Scores& weights, Shared& shared) {
  UNROLL for (int i = 0; i < kRows; ++i) {
    UNROLL for (int j = 0; j < kKeys; j += kKeyRun) {
      store_floats<kKeyRun>(&shared.weights[row_of(i)][key_of(j)], &weights[i][j]);
    }
  }
}

template <int kColumns>
DEVICE void multiply_four_keys(float (&sums)[kRows][kColumns], const Shared& shared,
                               const Slice& values, int key) {
  float weights[kRows][4];
  UNROLL for (int i = 0; i < kRows; ++i) {
    load_floats<4>(weights[i], &shared.weights[row_of(i)][key]);
  }
  UNROLL for (int k = 0; k < 4; ++k) {
    float value[kColumns];
    UNROLL for (int c = 0; c < kColumns; c += kColumnRun) {
      load_floats<kColumnRun>(&value[c], &values[key + k][column_of(c)]);
    }
    UNROLL for (int c = 0; c < kColumns; ++c) {
      UNROLL for (int i = 0; i < kRows; ++i) {
        sums[i][c] = gpu::fma(weights[i][k], value[c], sums[i][c]);
      }
    }
  }
}

// output = output * shrink + P V. Each step is summed on its own first, in the registers that the
// scores no longer need, because one running sum over thousands of keys would lose accuracy.
template <int kSlice = 0>
DEVICE void accumulate(Output& output, const RowValues& shrink, const Shared& shared,
                       Pipeline& pipeline, int first_key) {
  constexpr int kFirstColumn = kSlice * kSliceWidth / ROW_LANES;
  constexpr int kColumns = lesser(kSliceWidth / ROW_LANES, kOutputColumns - kFirstColumn);
  const Slice& values = pipeline.wait_for_values(kSlice, first_key);
  float sums[kRows][kColumns] = {};
  NO_UNROLL for (int key = 0; key < NBATCH_FA; key += LOOP_DEPTH) {
    UNROLL for (int k = 0; k < LOOP_DEPTH; k += 4) {
      multiply_four_keys(sums, shared, values, key + k);
    }
  }
  UNROLL for (int i = 0; i < kRows; ++i) {
    float* row = &output[i][kFirstColumn];
    UNROLL for (int c = 0; c < kColumns; ++c) row[c] = gpu::fma(row[c], shrink[i], sums[i][c]);
  }
  if constexpr (kSlice + 1 < kValueSlices)
    accumulate<kSlice + 1>(output, shrink, shared, pipeline, first_key);
}
