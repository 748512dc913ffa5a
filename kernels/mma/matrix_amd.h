// 16x16 matrix tiles over WMMA and MFMA. Include mma/matrix.h, which says what the names mean.
//
// Every product is computed transposed, so that a lane holds part of one query's row, and the
// scores can be the next operand where they lie.
#pragma once

constexpr int kLaneRows = 1, kLaneColumns = 256 / kWarpSize;
constexpr int kAdjacentColumns = MATRIX == MATRIX_GFX11 ? 1 : 4;
constexpr int kRowLanes = kWarpSize / 16, kRowLaneStride = 16;

DEVICE int lane_row(int) { return lane_index() % 16; }
DEVICE constexpr int register_of(int, int c) { return c; }
DEVICE constexpr int column_of(int row_lane, int c) {
  return MATRIX == MATRIX_GFX11 ? 2 * c + row_lane : kLaneColumns * row_lane + c;
}

// On gfx11 a lane holds all 16 values along the sum. The sum's order is free as long as both
// operands share it: memory's for Q and K, and the accumulator's for the weights and V.
constexpr int kInputs = MATRIX == MATRIX_GFX11 ? 16 : kLaneColumns;
using Operand = Words<kInputs / 2>;

template <class Tile>
DEVICE Operand load_left(Tile tile, int tile_row, int tile_column) {
  const int first = lane_index() / 16 * kInputs % 16;
  return *reinterpret_cast<const Operand*>(tile.at(tile_row, tile_column, lane_row(0), first));
}

template <class Tile>
DEVICE Operand load_right(Tile tile, int tile_row, int tile_column) {
  Operand operand{};
  UNROLL for (int e = 0; e < kInputs; ++e) {
    const int row_lane = MATRIX == MATRIX_GFX11 ? e / kLaneColumns : lane_index() / 16;
    const int row = column_of(row_lane, e % kLaneColumns);
    const char* value = tile.at(tile_row, tile_column, row, lane_index() % 16);
    operand.at[e / 2] |= unsigned(*reinterpret_cast<const unsigned short*>(value)) << e % 2 * 16;
  }
  return operand;
}

template <class Tile>
DEVICE Operand load_right_transposed(Tile tile, int tile_row, int tile_column) {
  return load_left(tile, tile_row, tile_column);
}

DEVICE Operand as_left(Words<kLaneColumns / 2> pairs) {
#if MATRIX == MATRIX_GFX11
  Operand operand;
  UNROLL for (int i = 0; i < 4; ++i) {
    const unsigned other = gpu::shuffle_xor(int(pairs.at[i]), 16);
    operand.at[i] = lane_index() < 16 ? pairs.at[i] : other;
    operand.at[i + 4] = lane_index() < 16 ? other : pairs.at[i];
  }
  return operand;
#else
  return pairs;
#endif
}

DEVICE void multiply_tiles(float* sum, Operand left, Operand right) {
  gpu::mma_16x16x16(sum, right, left, Half{});
}
