// dQ^T = K^T dS^T. It sums over all keys of a tile, so the consumers pool their dS in shared
// memory and share out the columns. Every tile then adds its result to the sums in the workspace.
#pragma once

#include "hopper/backward/products.h"
#include "hopper/backward/weights.h"
#include "hopper/backward/workspace.h"

class QueryGradient {
 public:
  DEVICE QueryGradient(const BackwardArgs& args, int consumer) : args_(args), consumer_(consumer) {}

  DEVICE void pool(const Step& step, const PackedScores& gradients) const {
    ScorePanels& pooled = shared().score_gradients[step.turn % DS_STAGES];
    const int row = lane_index() / 16 * 8 + lane_index() % 8;
    const unsigned key =
        first_key_of(consumer_) + warp_index() % 4 * kWarpRows + lane_index() / 8 % 2 * 8;
    char* first = pooled.at(row, key % pooled.kWidth) + key / pooled.kWidth * pooled.kPanelBytes;
    sm90a::Barrier& written = shared().score_ring.claim(step.turn);
    UNROLL for (int i = 0; i < kStepRows / 16; ++i) {
      sm90a::store_matrices_transposed(first + pooled.offset(16 * i, 0), gradients.of[i]);
    }
    announce(written);
  }

  // Pieces go to the consumers in rotation. This one may be past the last.
  DEVICE int first_piece(const Step& step) const {
    if constexpr (kPieces % kConsumers == 0) return consumer_;
    return (consumer_ + step.turn) % kConsumers;
  }

  DEVICE static void start(Scores& sum, const Step& step, const KeyPanels& keys, int piece) {
    const sm90a::Descriptor columns = describe(keys) + piece * keys.kPanelBytes;
    const ScorePanels& pooled = shared().score_gradients[step.turn % DS_STAGES];
    shared().score_ring.await(step.turn);
    sm90a::wgmma_begin();
    UNROLL for (int key = 0; key < kTileKeys; key += 16) {
      add_query_gradient(sum, columns + keys.offset(key, 0),
                         describe(pooled) + pooled.offset(0, key), key);
    }
    sm90a::wgmma_commit();
  }

  DEVICE static void release(const Step& step) { shared().score_ring.release(step.turn); }

  DEVICE void add(const Scores& sum, const Tile& tile, const Step& step, int piece) {
    const int warp = warp_index() % 4, slice = 4 * piece + warp;
    const int block = tile.place.row_tile(args_, step.head, step.first_row);
#if STAGED_DQ
    const Range tiles = tiles_adding_to(tile.sequence(args_), step.first_row);
    const int order = ORDERED ? unsigned(tile.first_key) / kTileKeys - tiles.begin : 0;
    sm90a::Barrier& written = claim_for({block, piece, order});
#endif
    UNROLL for (int i = 0; i < kStepRows / 8; ++i) {
      if (kSlices % 4 != 0 && slice >= kSlices) break;
#if STAGED_DQ
      store_floats<4>(shared().pieces[consumer_][warp].quads[i][lane_index()].at, sum + 4 * i);
#else
      Slice& target = Workspace(args_).sums(block)[slice];
      sm90a::add_four_floats(target.quads[i][lane_index()].at, sum + 4 * i);
#endif
    }
#if STAGED_DQ
    announce(written);
#endif
  }

  // Tells the thread that adds this consumer's pieces that no more will come.
  DEVICE void close() {
    if (STAGED_DQ) announce(claim_for({-1}));
  }

 private:
  DEVICE sm90a::Barrier& claim_for(Destination destination) {
    sm90a::Barrier& written = shared().piece_rings[consumer_].claim(staged_++);
    if (gpu::thread_index() % kWarpgroupThreads == 0)
      shared().destinations[consumer_] = destination;
    return written;
  }

  DEVICE static void announce(sm90a::Barrier& written) {
    sm90a::fence_before_async();
    gpu::sync_warp();
    written.arrive_as_warp();
  }

  const BackwardArgs& args_;
  const int consumer_;
  unsigned staged_ = 0;
};
