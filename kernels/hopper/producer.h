// The producer warpgroup: one warp schedules, and one thread each loads queries, keys and values.
#pragma once

#include "hopper/scheduler.h"

struct TensorMaps {
  const sm90a::TensorMap &query, &key, &value, &output;
};

// Loads this block's share of the rows into every block of the cluster. TMA fills what lies past
// the tensor's ends with zeros, so only the scores need a mask.
template <int kBlocks, int kRows, int kColumns>
DEVICE void load_panels(Panels<kRows, kColumns>& panels, const sm90a::TensorMap& map,
                        sm90a::Corner corner, sm90a::Barrier& landed) {
  const int row = kBlocks == 1 ? 0 : cluster_rank() * (kRows / kBlocks);
  corner.row += row;
  landed.arrive_expecting(sizeof panels);
  UNROLL for (corner.column = 0; corner.column < kColumns; corner.column += panels.kWidth) {
    map.load<kBlocks>(panels.bytes + panels.offset(row, corner.column), corner, landed);
  }
}

template <class Work>
DEVICE void for_each_tile(Work work) {
  for (unsigned turn = 0;; ++turn) {
    const Tile tile = await_tile(turn);
    if (tile.blocks == 0) return;
    shared().tile_ring.release(turn);
    work(tile);
  }
}

DEVICE void load_queries(const sm90a::TensorMap& map) {
  auto& ring = shared().query_ring;
  unsigned turn = 0;
  for_each_tile([&](const Tile& tile) {
    sm90a::Corner corner{0, tile.first_row + cluster_rank() * kBlockRows, tile.head, tile.batch};
    if (Q_STAGES == 1 && !Q_IN_REGISTERS && turn > 0) {
      // The consumers will be waiting from the moment that the only buffer is free.
      UNROLL for (corner.column = 0; corner.column < HEAD_DIM;
                  corner.column += QueryPanels::kWidth) {
        map.fetch_into_l2(corner);
      }
    }
    load_panels<1>(shared().queries[ring.stage(turn)], map, corner, ring.claim(turn));
    ++turn;
  });
}

// Keys or values, from a tile's last block to its first.
template <class Buffer>
DEVICE void load_blocks(const sm90a::TensorMap& map, Buffer* buffers,
                        Ring<NSTAGES, CLUSTER>& ring) {
  unsigned turn = 0;
  for_each_tile([&](const Tile& tile) {
    NO_UNROLL for (int block = tile.blocks - 1; block >= 0; --block, ++turn) {
      const sm90a::Corner corner{0, tile.origin + block * kKeys, tile.kv_head, tile.batch};
      load_panels<CLUSTER>(buffers[ring.stage(turn)], map, corner, ring.claim(turn));
    }
  });
  ring.drain(turn);
}

constexpr int kLoaderWarps = 3;

DEVICE void produce(const AttentionArgs& args, const TensorMaps& maps, int section_heads) {
  const int warp = uniform(warp_index());
  if (warp == kLoaderWarps) return schedule_tiles(args, section_heads);
  if (lane_index() != 0) return;
  if (warp == 0) load_queries(maps.query);
  if (warp == 1) load_blocks(maps.key, shared().keys, shared().key_ring);
  if (warp == 2) load_blocks(maps.value, shared().values, shared().value_ring);
}
