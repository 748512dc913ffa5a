// The producer warpgroup: one warp schedules, and one each loads queries, keys and values.
#pragma once

#include "hopper/scheduler.h"

struct TensorMaps {
  const sm90a::TensorMap &query, &key, &value, &output;
};

// Loads this block's share of the rows into every block of the cluster. TMA fills what lies past
// the tensor's ends with zeros, so only the scores need a mask. A whole warp calls this.
template <int kBlocks, int kRows, int kColumns>
DEVICE void load_panels(Panels<kRows, kColumns>& panels, const sm90a::TensorMap& map,
                        sm90a::Corner corner, sm90a::Barrier& landed) {
  const int row = kBlocks == 1 ? 0 : cluster_rank() * (kRows / kBlocks);
  corner.row += row;
  gpu::sync_warp();
  if (lane_index() != 0) return;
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
    gpu::sync_warp();
    shared().tile_ring.release(turn);
    work(tile);
  }
}

DEVICE void load_queries(const sm90a::TensorMap& map) {
  auto& ring = shared().query_ring;
  unsigned turn = 0;
  for_each_tile([&](const Tile& tile) {
    sm90a::Corner corner = tile.row_corner(tile.first_row + cluster_rank() * kBlockRows);
    if (Q_STAGES == 1 && !Q_IN_REGISTERS && turn > 0 && lane_index() == 0) {
      // With one buffer the consumers wait for the whole of this load, so bring it into L2 early.
      UNROLL for (corner.column = 0; corner.column < HEAD_DIM;
                  corner.column += QueryPanels::kWidth) {
        map.fetch_into_l2(corner);
      }
    }
    load_panels<1>(shared().queries[ring.stage(turn)], map, corner, ring.claim(turn));
    ++turn;
  });
}

// Calls work(tile, corner, turn) for each tile's blocks of keys, from the last to the first.
// Returns how many blocks there were in all.
template <class Work>
DEVICE unsigned for_each_block(Work work) {
  unsigned turn = 0;
  for_each_tile([&](const Tile& tile) {
    NO_UNROLL for (int block = tile.blocks - 1; block >= 0; --block, ++turn) {
      work(tile, tile.key_corner(tile.origin + block * kKeys), turn);
    }
  });
  return turn;
}

DEVICE void load_keys(const sm90a::TensorMap& map) {
  auto& ring = shared().key_ring;
  ring.drain(for_each_block([&](const Tile&, sm90a::Corner corner, unsigned turn) {
    load_panels<CLUSTER>(shared().keys[ring.stage(turn)], map, corner, ring.claim(turn));
  }));
}

// Zeroes the rows of a block that are not `kept`. Swizzling moves nothing out of its row.
DEVICE void clear_padding(ValuePanels& values, int first_key, KeyRange kept) {
  constexpr int kRowChunks = ValuePanels::kRowBytes / 16;
  NO_UNROLL for (int row = lane_index() / kRowChunks; row < kKeys; row += kWarpSize / kRowChunks) {
    if (kept.holds(first_key + row)) continue;
    UNROLL for (int column = 0; column < V_HEAD_DIM; column += values.kWidth) {
      char* chunks = values.bytes + values.offset(row, column);
      reinterpret_cast<Words<4>*>(chunks)[lane_index() % kRowChunks] = {};
    }
  }
  sm90a::fence_before_async();
  gpu::sync_warp();
}

// Padding may hold NaN, which a weight of 0 would not hide. So a block that reaches into it lands
// behind a barrier of its own, and the whole warp clears those rows before the consumers see it.
DEVICE void load_values(const AttentionArgs& args, const sm90a::TensorMap& map) {
  auto& ring = shared().value_ring;
  unsigned parities = 0;  // a bit for each stage
  ring.drain(for_each_block([&](const Tile& tile, sm90a::Corner corner, unsigned turn) {
    const int stage = ring.stage(turn), key = corner.row;
    const KeyRange block{key, lesser(key + kKeys, tile.sequence(args).kv_len)};
    const bool padded = !tile.head_keys.covers(block);
    sm90a::Barrier& full = ring.claim(turn);
    sm90a::Barrier& landed = padded ? shared().padded_values[stage] : full;
    load_panels<CLUSTER>(shared().values[stage], map, corner, landed);
    if (!padded) return;
    landed.wait(parities >> stage & 1);
    parities ^= 1 << stage;
    clear_padding(shared().values[stage], key, tile.head_keys);
    if (lane_index() == 0) full.arrive();
  }));
}

constexpr int kLoaderWarps = 3;

DEVICE void produce(const AttentionArgs& args, const TensorMaps& maps, int section_heads) {
  const int warp = uniform(warp_index());
  if (warp == 0) return load_queries(maps.query);
  if (warp == 1) return load_keys(maps.key);
  if (warp == 2) return load_values(args, maps.value);
  schedule_tiles(args, section_heads);
}
