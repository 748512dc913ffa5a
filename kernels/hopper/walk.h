// How a warp of the producer follows the scheduled tiles and their blocks of keys.
#pragma once

#include "hopper/layout.h"

// Calls work(tile, turn) for each tile. The tile stays in shared memory meanwhile.
template <class Work>
DEVICE void for_each_tile(Work work) {
  for (unsigned turn = 0;; ++turn) {
    const Tile& tile = await_tile(turn);
    if (tile.blocks == 0) return;
    work(tile, turn);
    gpu::sync_warp();
    shared().tile_ring.release(turn);
  }
}

struct Block {
  const Tile& tile;
  int key;        // its first
  int remaining;  // how many of the tile's blocks follow it
  unsigned turn;  // how many blocks came before it, in all tiles
};

// Calls work(block) for each tile's blocks, from the last to the first. Returns how many there
// were.
template <class Work>
DEVICE unsigned for_each_block(Work work) {
  unsigned turn = 0;
  for_each_tile([&](const Tile& tile, unsigned tile_turn) {
    int index = 0;
    NO_UNROLL for (int remaining = tile.blocks - 1; remaining >= 0; --remaining, ++turn) {
#if SKIP_BLOCKS
      const VisibleBlocks& visible = shared().visible[tile_turn % kTileStages];
      index = (remaining == tile.blocks - 1 ? visible.last() : visible.before(index)).index;
#else
      index = remaining;
#endif
      work(Block{tile, tile.origin + index * kKeys, remaining, turn});
    }
  });
  return turn;
}
