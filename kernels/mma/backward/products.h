// A warp's matrix product. A factor is anything with `left` or `right`, and a `unit`.
#pragma once

#include "mma/backward/matrix.h"

// sums += left right, with kDepth tiles along the sum.
#if DTYPE != DTYPE_FP32
template <int kDepth, int kRowTiles, int kColumnTiles, class Left, class Right>
DEVICE void multiply_add(Sums<kRowTiles, kColumnTiles>& sums, const Left& left,
                         const Right& right) {
  UNROLL for (int k = 0; k < kDepth; ++k) {
    Operand rows[kRowTiles];
    UNROLL for (int m = 0; m < kRowTiles; ++m) rows[m] = left.left(m, k, kHigh);
    UNROLL for (int n = 0; n < kColumnTiles; ++n) {
      const Operand columns = right.right(k, n, kHigh);
      UNROLL for (int m = 0; m < kRowTiles; ++m) multiply_tiles(sums.tile[m][n], rows[m], columns);
    }
  }
}
#else
// Three fp16 products make one of fp32. The matrix units truncate as they add, so a stretch of the
// sum starts from zero, takes the small terms first, and joins the rest by a rounding FMA.
template <int kDepth, int kFirst = 0, int kRowTiles, int kColumnTiles, class Left, class Right>
DEVICE void multiply_add(Sums<kRowTiles, kColumnTiles>& sums, const Left& left,
                         const Right& right) {
  constexpr int kStretch = lesser(kDepth - kFirst, kRowTiles == 1 ? 4 : 2);
  Operand rows[kStretch][kRowTiles][kParts];
  UNROLL for (int k = 0; k < kStretch; ++k) {
    UNROLL for (int m = 0; m < kRowTiles; ++m) {
      UNROLL for (int p = 0; p < kParts; ++p) rows[k][m][p] = left.left(m, kFirst + k, p);
    }
  }
  const float unit = left.unit * right.unit;
  UNROLL for (int n = 0; n < kColumnTiles; ++n) {
    Sums<kRowTiles, 1> product;
    auto add = [&](int k, int part, Operand columns) {
      UNROLL for (int m = 0; m < kRowTiles; ++m) {
        multiply_tiles(product.tile[m][0], rows[k][m][part], columns);
      }
    };
    Operand high[kStretch];
    UNROLL for (int k = 0; k < kStretch; ++k) {
      high[k] = right.right(kFirst + k, n, kHigh);
      add(k, kLow, high[k]);
      add(k, kHigh, right.right(kFirst + k, n, kLow));
    }
    UNROLL for (int k = 0; k < kStretch; ++k) add(k, kHigh, high[k]);
    product.for_each([&](int m, int, int i, int, int) {
      sums.tile[m][n][i] = gpu::fma(product.tile[m][0][i], unit, sums.tile[m][n][i]);
    });
  }
  if constexpr (kFirst + kStretch < kDepth)
    multiply_add<kDepth, kFirst + kStretch>(sums, left, right);
}
#endif
