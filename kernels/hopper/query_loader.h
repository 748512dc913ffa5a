// The warp that brings a tile's rows of Q into shared memory.
#pragma once

#include "hopper/copies.h"

// Interleaved heads are no box that TMA could copy, so four lanes copy each row. Rows past the end
// are zeroed as far as a consumer's warp has live ones, since its lanes vote on their scores.
DEVICE void gather_queries(const AttentionArgs& args, const Tile& tile, int first_row,
                           LandedQueries& panels) {
  constexpr int kChunk = 16 / kFactorBytes, kColumns = round_up(HEAD_DIM, kStepWidth);
  const int live = tile.row_count(args) - first_row, first_column = lane_index() % 4 * kChunk;
  const int end = lesser(round_up(greater(live, 0), kWarpRows), kBlockRows);
  NO_UNROLL for (int row = greater(-first_row, 0) + lane_index() / 4; row < end; row += 8) {
    const Query query = tile.query(first_row + lesser(row, live - 1));
    const long long offset =
        tile.sequence(args).row_offset(args.query_strides, query.head, query.row);
    const char* source = static_cast<const char*>(args.query) + offset * kFactorBytes;
    UNROLL for (int pass = 0; pass < ceil_div(kColumns, 4 * kChunk); ++pass) {
      const int column = first_column + pass * 4 * kChunk;
      const bool exists = row < live && column < HEAD_DIM;
      gpu::copy_async(panels.at(row, column), source + column * kFactorBytes, exists);
    }
  }
  gpu::commit_copies();
  gpu::wait_for_copies<0>();
  sm90a::fence_before_async();
  gpu::sync_warp();
}

DEVICE void load_queries(const AttentionArgs& args, const sm90a::TensorMap& map) {
  auto& ring = shared().query_ring;
  for_each_tile([&](const Tile& tile, unsigned turn) {
    const int first_row = tile.first_row + cluster_rank() * kBlockRows;
    LandedQueries& panels = landed_queries(shared().queries[ring.stage(turn)]);
    if (PACK_HEADS) {
      sm90a::Barrier& full = ring.claim(turn);
      gather_queries(args, tile, first_row, panels);
      full.arrive_as_warp();
      return;
    }
    sm90a::Corner corner = tile.row_corner(first_row);
    if (Q_STAGES == 1 && !Q_IN_REGISTERS && turn > 0 && lane_index() == 0) {
      // With one buffer the consumers wait for the whole of this load, so bring it into L2 early.
      UNROLL for (corner.column = 0; corner.column < HEAD_DIM; corner.column += panels.kWidth) {
        map.fetch_into_l2(corner);
      }
    }
    load_panels<1>(panels, map, corner, ring.claim(turn));
  });
}
