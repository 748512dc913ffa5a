// 16x16 matrix tiles over mma.sync. Include mma/matrix.h, which says what the names mean.
#pragma once

constexpr int kLaneRows = 2, kLaneColumns = 4, kAdjacentColumns = 2;
constexpr int kRowLanes = 4, kRowLaneStride = 1;

DEVICE int lane_row(int r) { return lane_index() / 4 + 8 * r; }
DEVICE constexpr int column_of(int row_lane, int c) { return c / 2 * 8 + 2 * row_lane + c % 2; }
DEVICE constexpr int register_of(int r, int c) { return c / 2 * 4 + 2 * r + c % 2; }

using Operand = Words<4>;

template <class Tile>
DEVICE Operand load_left(Tile tile, int tile_row, int tile_column) {
  const unsigned lane = lane_index();
  return gpu::load_matrices(tile.at(tile_row, tile_column, lane % 16, lane / 16 * 8));
}

CONSTEXPR int tile_group(int /*tiles*/) { return 1; }
DEVICE constexpr int output_column_of(int row_lane, int c) { return column_of(row_lane, c); }

template <int kGroup, class Tile>
DEVICE Operand load_right(Tile tile, int tile_row, int tile_column) {
  const unsigned lane = lane_index();
  return gpu::load_matrices_transposed(tile.at(tile_row, tile_column, lane % 16, lane / 16 * 8));
}

template <class Tile>
DEVICE Operand load_right_transposed(Tile tile, int tile_row, int tile_column) {
  const unsigned lane = lane_index();
  return gpu::load_matrices(tile.at(tile_row, tile_column, lane / 16 * 8 + lane % 8, lane & 8));
}

DEVICE unsigned round_pair(float first, float second, Half type) {
  return gpu::pack(first, second, type);
}

// An accumulator's layout is a left operand's already.
DEVICE Operand as_left(Words<4> pairs) { return pairs; }

DEVICE void multiply_tiles(float* sum, Operand left, Operand right) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const unsigned* columns = right.at + 2 * half;
#if MATRIX == MATRIX_SM80
    gpu::mma_16x8x16(sum + 4 * half, left, {columns[0], columns[1]}, Half{});
#else
    gpu::mma_16x8x8(sum + 4 * half, {left.at[0], left.at[1]}, {columns[0]}, Half{});
    gpu::mma_16x8x8(sum + 4 * half, {left.at[2], left.at[3]}, {columns[1]}, Half{});
#endif
  }
}
