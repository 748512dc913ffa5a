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
