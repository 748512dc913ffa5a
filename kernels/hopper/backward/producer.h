// The producer warpgroup. One thread takes tiles and loads; one for each consumer adds its pieces.
#pragma once

#include "hopper/backward/workspace.h"

struct TensorMaps {
  const sm90a::TensorMap &query, &key, &value, &output_gradient;
};

DEVICE sm90a::Corner corner_of_keys(const BackwardArgs& args, const Tile& tile) {
  const Sequence sequence = tile.sequence(args);
  return {0, sequence.key_start + tile.first_key, tile.kv_head, RAGGED_BATCH ? 0 : sequence.batch};
}

// With one buffer the consumers wait for the whole of this load, so it starts early.
DEVICE void fetch_keys_into_l2(const TensorMaps& maps, sm90a::Corner box) {
  UNROLL for (; box.column < greater(HEAD_DIM, V_HEAD_DIM); box.column += KeyPanels::kWidth) {
    if (box.column < HEAD_DIM) maps.key.fetch_into_l2(box);
    if (box.column < V_HEAD_DIM) maps.value.fetch_into_l2(box);
  }
}

DEVICE void load_keys(const TensorMaps& maps, sm90a::Corner corner, unsigned turn) {
  sm90a::Barrier& landed = shared().key_ring.claim(turn);
  landed.arrive_expecting(sizeof(KeyPanels) + sizeof(ValuePanels));
  load_box<1>(shared().keys[turn % KV_STAGES], 0, maps.key, corner, landed);
  load_box<1>(shared().values[turn % KV_STAGES], 0, maps.value, corner, landed);
}

DEVICE void load_rows(const BackwardArgs& args, const TensorMaps& maps, const Placement& place,
                      int head, int row, unsigned turn) {
  const Sequence sequence = place.sequence(args);
  const sm90a::Corner corner{0, sequence.row_start + row, head, RAGGED_BATCH ? 0 : sequence.batch};
  const StepTerms* terms = Workspace(args).terms(place.row_tile(args, head, row));
  const int stage = turn % NSTAGES;
  sm90a::Barrier& landed = shared().row_ring.claim(turn);
  if (FOR_RACECHECK) shared().terms[stage] = *terms;
  landed.arrive_expecting(sizeof(QueryPanels) + sizeof(OutputPanels) +
                          !FOR_RACECHECK * sizeof(StepTerms));
  load_box<1>(shared().queries[stage], 0, maps.query, corner, landed);
  load_box<1>(shared().output_gradients[stage], 0, maps.output_gradient, corner, landed);
  if (!FOR_RACECHECK) sm90a::load_bytes(&shared().terms[stage], terms, sizeof(StepTerms), landed);
}

// Tiles are taken in order, and only by running blocks. So the earliest unfinished tile is always
// being worked on, and ORDERED, in which a tile waits only for earlier ones, cannot hang.
DEVICE void load_tiles(const BackwardArgs& args, const TensorMaps& maps, const Schedule& schedule) {
  const Workspace workspace(args);
  unsigned step = 0;
  for (unsigned turn = 0;; ++turn) {
    sm90a::Barrier& written = shared().tile_ring.claim(turn);
    Tile& tile = shared().tiles[turn % kTileStages];
    schedule.place(args, workspace.tiles_taken().take_next(), tile);
    written.arrive();
    if (tile.first_key < 0) return;
    if (KV_STAGES == 1 && turn > 0) fetch_keys_into_l2(maps, corner_of_keys(args, tile));
    if (BACKGROUND_ROWS) schedule.await_prepared(args, tile.place, tile.kv_head);
    if (tile.last_row < tile.first_row) load_keys(maps, corner_of_keys(args, tile), turn);
    NO_UNROLL for (int row = tile.last_row; row >= tile.first_row; row -= kStepRows) {
      NO_UNROLL for (int head = tile.first_head; head <= tile.last_head; ++head) {
        load_rows(args, maps, tile.place, head, row, step++);
        // A buffer for rows comes free before the one for keys does.
        if (head == tile.first_head && row == tile.last_row)
          load_keys(maps, corner_of_keys(args, tile), turn);
      }
    }
  }
}

#if STAGED_DQ
DEVICE void add_pieces(const BackwardArgs& args, int consumer) {
  const Workspace workspace(args);
  auto& ring = shared().piece_rings[consumer];
  for (unsigned turn = 0;; ++turn) {
    ring.await(turn);
    const Destination to = shared().destinations[consumer];
    if (to.block < 0) return;
    sm90a::Counter& added = workspace.tiles_added(to.block, to.piece);
    if (ORDERED) added.await(to.order);
    sm90a::add_floats(workspace.sums(to.block)[4 * to.piece].quads[0][0].at,
                      shared().pieces[consumer], lesser(kSlices - 4 * to.piece, 4) * sizeof(Slice));
    sm90a::wait_for_store_reads();
    ring.release_as_thread(turn);
    if (ORDERED || BACKGROUND_ROWS) added.advance();
  }
}
#endif

DEVICE void produce(const BackwardArgs& args, const TensorMaps& maps, const Schedule& schedule) {
  const int warp = uniform(warp_index());
  if (lane_index() != 0) return;
  if (warp == 0) return load_tiles(args, maps, schedule);
#if STAGED_DQ
  if (warp <= kConsumers) add_pieces(args, warp - 1);
#endif
}
