// The one matrix product of which the backward pass is made.
#pragma once

#include "cpu/vector.h"

namespace cpu_attention {
namespace {

static_assert(8 % TILES == 0 && TILE_Q % 16 == 0 && NBATCH_FA % 16 == 0);

// The left factor, whose elements are broadcast one at a time. So it may be transposed for free.
template <int kRowStride, int kStepStride>
struct Scalars {
  const float* first;

  Scalars from(int row, int step) const { return {first + row * kRowStride + step * kStepStride}; }
  Scalars<kStepStride, kRowStride> transposed() const { return {first}; }
};

// The right factor or the result: rows of adjacent vectors.
template <int kStride>
struct Vectors {
  Floats* first;

  Floats* operator[](int row) const { return first + row * kStride; }
  Vectors from(int row, int vector) const { return {(*this)[row] + vector}; }
  Scalars<kStride * kLanes, 1> scalars() const { return {reinterpret_cast<const float*>(first)}; }
};

// A row has an odd number of vectors, since rows a power of two apart evict each other.
template <int kRows, int kVectors>
struct Matrix {
  Floats rows[kRows][kVectors | 1];

  Vectors<(kVectors | 1)> from(int row, int vector) { return {rows[row] + vector}; }
};

struct Extent {
  int rows;  // rounded up to a multiple of TILES
  int steps, vectors;
};

// Multiplies in TILES x kVectors sums that stay in registers.
template <int kVectors, typename Result, typename Left, typename Right>
NOT_INLINED void multiply_panel(Result result, Left left, Right right, int rows, int steps,
                                bool adds) {
  for (int row = 0; row < rows; row += TILES) {
    Floats sums[TILES][kVectors];
    UNROLLED for (int t = 0; t < TILES; ++t) {
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[t][v] = Floats{};
    }
    Left scalars = left.from(row, 0);
    Right vectors = right;
    int step = 0;
    do {
      UNROLLED for (int t = 0; t < TILES; ++t) {
        const Floats scalar = broadcast(*scalars.from(t, 0).first);
        UNROLLED for (int v = 0; v < kVectors; ++v) sums[t][v] += scalar * vectors[0][v];
      }
      scalars = scalars.from(0, 1), vectors = vectors.from(1, 0);
    } while (++step < steps);
    const Result target = result.from(row, 0);
    UNROLLED for (int t = 0; t < TILES; ++t) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        target[t][v] = adds ? target[t][v] + sums[t][v] : sums[t][v];
      }
    }
  }
}

// Sums kPiece steps at a time. That part of the right factor stays in the L1 cache, and the
// rounding error of one long sum would show in an fp32 result.
template <int kPiece, int kVectors = VECTORS, typename Result, typename Left, typename Right>
void multiply(Result result, Left left, Right right, Extent extent, bool adds) {
  for (; extent.vectors >= kVectors; extent.vectors -= kVectors) {
    for (int step = 0; step < extent.steps; step += kPiece) {
      multiply_panel<kVectors>(result, left.from(0, step), right.from(step, 0), extent.rows,
                               min(kPiece, extent.steps - step), adds || step > 0);
    }
    result = result.from(0, kVectors), right = right.from(0, kVectors);
  }
  if constexpr (kVectors > 1) multiply<kPiece, kVectors - 1>(result, left, right, extent, adds);
}

template <int kPiece = 64, typename Result, typename Left, typename Right>
void set_to_product(Result result, Left left, Right right, Extent extent) {
  multiply<kPiece>(result, left, right, extent, false);
}

template <typename Result, typename Left, typename Right>
void add_product(Result result, Left left, Right right, Extent extent) {
  multiply<64>(result, left, right, extent, true);
}

}  // namespace
}  // namespace cpu_attention
