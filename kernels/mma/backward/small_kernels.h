// The work before and after the products. A block takes one entry of an array of the workspace.
#pragma once

#include "mma/backward/gradients.h"

constexpr int kSmallThreads = 256, kSmallWarps = kSmallThreads / kWarpSize;

// Entry `tile` of the terms or of dQ's sums, where a batch entry has this many heads.
DEVICE Step step_of_rows(const BackwardArgs& args, unsigned tile, unsigned heads) {
  const unsigned head = tile / query_tiles(args), row = tile % query_tiles(args) * TILE_Q;
  return {int(head / heads), int(head % heads), 0, int(row), 0};
}

// The block's entry of the bias's sums.
DEVICE Step step_of_mask(const BackwardArgs& args) {
  const unsigned heads = args.mask_gradient_strides.head ? args.heads : 1;
  Step step = step_of_rows(args, gpu::block_x() / key_tiles(args), heads);
  step.first_key = gpu::block_x() % key_tiles(args) * NBATCH_FA;
  return step;
}

// Calls visit(tile_row, tile_column, values) for a warp's share of the tiles.
template <int kRowTiles, int kColumnTiles, class Visit>
DEVICE void read_sums(const StepSums<kRowTiles, kColumnTiles>& sums, Visit visit) {
  constexpr int kTiles = kRowTiles * kColumnTiles, kRounds = ceil_div(kTiles, kSmallWarps);
  Sums<1, 1> values[kRounds];
  UNROLL for (int round = 0; round < kRounds; ++round) {
    const unsigned tile = lesser(round * kSmallWarps + warp_index(), kTiles - 1);
    sums.tile[tile / kColumnTiles][tile % kColumnTiles].read(values[round].tile[0][0]);
  }
  UNROLL for (int round = 0; round < kRounds; ++round) {
    const unsigned tile = round * kSmallWarps + warp_index();
    if (tile < kTiles) visit(tile / kColumnTiles, tile % kColumnTiles, values[round]);
  }
}

DEVICE void prepare_rows(const BackwardArgs& args, const Workspace& workspace, bool clears_sums) {
  const Step step = step_of_rows(args, gpu::block_x(), args.heads);
  if (clears_sums) workspace.query_sums(args, step).clear<kSmallThreads>();
  workspace.terms(args, step).compute<kSmallThreads, TILE_Q <= 32 ? 8 : 4>(args, step);
}

DEVICE void round_query_sums(const BackwardArgs& args, const Workspace& workspace) {
  // The last sums to be added to are the likeliest still to be in the cache.
  const Step step = step_of_rows(args, gpu::grid_x() - 1 - gpu::block_x(), args.heads);
  read_sums(workspace.query_sums(args, step), [&](int m, int n, const Sums<1, 1>& sums) {
    query_gradient_rows(args, step).store(m, n, sums.tile[0], args.scale, 0);
  });
}

DEVICE void round_mask_sums(const BackwardArgs& args, const Workspace& workspace) {
  const Step step = step_of_mask(args);
  MaskElement* const target = mask_gradient_at(args, step);
  read_sums(workspace.mask_sums(args, step), [&](int m, int n, const Sums<1, 1>& sums) {
    Sums<1, 1>::for_each([&](int, int, int i, int key, int row) {
      key += 16 * m, row += 16 * n;
      if (row < step.rows(args) && key < step.keys(args))
        target[row * args.mask_gradient_strides.row + key] =
            rounded_to<MaskElement>(sums.tile[0][0][i]);
    });
  });
}

// Adds up the splits of dK and dV in a fixed order. A block takes 16 keys, which y counts.
DEVICE void join_splits(const BackwardArgs& args, const Workspace& workspace, int splits) {
  const Turn turn(args.batch * args.kv_heads, key_tiles(args), 0);
  const int batch = turn.head / args.kv_heads, kv_head = turn.head % args.kv_heads;
  const Step step{batch, 0, kv_head, 0, int(turn.tile) * NBATCH_FA};
  const SplitSums* const parts = workspace.split_sums(args, step, splits);
  const int m = gpu::block_y();
  for (int tile = warp_index(); tile < (kKeyDim + kValueDim) / 16; tile += kSmallWarps) {
    const bool is_key = tile < kKeyDim / 16;
    const int n = is_key ? tile : tile - kKeyDim / 16;
    float total[1][kLaneValues] = {};
    for (int split = 0; split < splits; ++split) {
      float part[kLaneValues];
      (is_key ? parts[split].keys.tile[m][n] : parts[split].values.tile[m][n]).read(part);
      UNROLL for (int i = 0; i < kLaneValues; ++i) total[0][i] += part[i];
    }
    is_key ? key_gradient_rows(args, step).store(m, n, total, args.scale, 0)
           : value_gradient_rows(args, step).store(m, n, total, 1, 0);
  }
}
