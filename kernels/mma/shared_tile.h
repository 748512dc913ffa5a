// Rows of 16-bit values in shared memory, laid out so that a column of chunks meets every bank.
#pragma once

#include "mma/shape.h"

template <int kWidth>
struct SharedTile {
  // Swizzling wastes no memory, but needs rows that divide the 128 bytes of the banks or are a
  // multiple of them. Others are padded. So are all of RDNA's, where a lane reads up to 16 rows of
  // V for one operand, and would need an address for each.
  static constexpr bool kSwizzled =
      (!on_amd() || MATRIX == MATRIX_CDNA) && (kWidth == 32 || kWidth % 64 == 0);
  static constexpr int kPitch = 2 * kWidth + (kSwizzled ? 0 : 16);

  DEVICE char* at(unsigned row, unsigned column) const {
    const unsigned swizzle = !kSwizzled ? 0 : kWidth == 32 ? row / 2 % 4 : row % 8;
    return base + (row * kPitch + (2 * (first_column + column) ^ 16 * swizzle));
  }

  // The same within the 16x16 tile at (tile_row, tile_column). In this form the compiler sees that
  // tiles differ by constants, and keeps a few addresses rather than one for each.
  DEVICE char* at(int tile_row, int tile_column, unsigned row, unsigned column) const {
    return at(row, tile_column % 4 * 16 + column) + tile_row * 16 * kPitch + tile_column / 4 * 128;
  }

  char* base;
  unsigned first_column;
};
