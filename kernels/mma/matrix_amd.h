// 16x16 matrix tiles over WMMA and MFMA. Include mma/matrix.h, which says what the names mean.
//
// Every product is computed transposed, so that a lane holds part of one query's row, and the
// scores can be the next operand where they lie.
#pragma once

constexpr int kLaneRows = 1, kLaneColumns = 256 / kWarpSize, kAdjacentColumns = 4;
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

// CDNA's lanes hold only 8 bytes of a tile of Q or K. Where the tiles come in pairs, a lane reads
// 16 adjacent bytes and gives half to each, which halves the reads and avoids their bank conflicts.
constexpr int kTilesARead =
    MATRIX == MATRIX_CDNA && kKeyDim % 32 == 0 && kKeyWidth % 32 == 0 ? 2 : 1;

template <class Tile>
DEVICE Operand load_left(Tile tile, int tile_row, int tile_column) {
  const int which = tile_column % kTilesARead,
            first = lane_index() / 16 * kInputs % 16 * kTilesARead;
  const char* values = tile.at(tile_row, tile_column - which, lane_row(0), first);
  const auto words = *reinterpret_cast<const Words<kTilesARead * kInputs / 2>*>(values);
  Operand operand;
  UNROLL for (int i = 0; i < kInputs / 2; ++i) operand.at[i] = words.at[which * kInputs / 2 + i];
  return operand;
}

template <class Tile>
DEVICE Operand load_right_transposed(Tile tile, int tile_row, int tile_column) {
  return load_left(tile, tile_row, tile_column);
}

// An operand of V runs down a column, and LDS has no transposing read. So a group of tiles takes
// its columns in turn: a lane reads adjacent columns in one access, and gives one to each tile.
CONSTEXPR int tile_group(int tiles) { return tiles % 4 == 0 ? 4 : tiles % 2 == 0 ? 2 : 1; }

// The order of V's columns is free too, and makes a lane's columns of the output adjacent.
DEVICE constexpr int output_column_of(int row_lane, int c) { return kLaneColumns * row_lane + c; }

template <int kGroup>
struct RightGroup {
  unsigned rows[kInputs][ceil_div(kGroup, 2)];
};

template <int kGroup>
DEVICE Operand operand_of(const RightGroup<kGroup>& group, int n) {
  Operand operand;
  UNROLL for (int e = 0; e < kInputs; e += 2) {
    operand.at[e / 2] = gpu::join_halves(group.rows[e][n / 2], group.rows[e + 1][n / 2], n % 2);
  }
  return operand;
}

template <int kGroup, class Tile>
DEVICE RightGroup<kGroup> load_right(Tile tile, int tile_row, int tile_column) {
  const unsigned x = lane_index() % 16;
  const unsigned place = MATRIX == MATRIX_GFX11 ? x % 2 * 8 + x / 2 : x;  // see output_column_of
  RightGroup<kGroup> group;
  UNROLL for (int e = 0; e < kInputs; ++e) {
    const int row_lane = MATRIX == MATRIX_GFX11 ? e / kLaneColumns : lane_index() / 16;
    const int row = column_of(row_lane, e % kLaneColumns);
    const char* values = tile.at(tile_row, tile_column, row, place * kGroup);
    if constexpr (kGroup == 1) {
      group.rows[e][0] = *reinterpret_cast<const unsigned short*>(values);
    } else {
      const auto words = *reinterpret_cast<const Words<kGroup / 2>*>(values);
      UNROLL for (int i = 0; i < kGroup / 2; ++i) group.rows[e][i] = words.at[i];
    }
  }
  return group;
}

DEVICE unsigned round_pair(float first, float second, Fp16 type) {
  return gpu::pack(first, second, type);
}

// No instruction rounds to bf16, and gpu::pack takes three times as many as this. Here ties round
// up and a NaN may be lost, which a weight can afford: its NaN reaches the output through the sum.
DEVICE unsigned round_pair(float first, float second, Bf16) {
  return gpu::join_halves(gpu::to_bits(first) + 0x8000, gpu::to_bits(second) + 0x8000, 1);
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
