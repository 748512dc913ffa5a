// The rows of a ragged batch that belong to no sequence: those outside its offsets.
#pragma once

#include "common/numbers.h"
#include "common/sequence.h"

// Writes them as rows that saw no key. Every block of the grid calls this, and a warp takes a row.
DEVICE void clear_unused_rows(const AttentionArgs& args) {
  constexpr int kWarps = NTHREADS / kWarpSize;
  constexpr int kChunk = 16 / sizeof(Element), kChunks = V_HEAD_DIM / kChunk;
  const RowRange used = Sequence::used_rows(args);
  const unsigned rows = (args.tokens - used.count()) * args.heads;
  NO_UNROLL for (long long flat = 1LL * gpu::block_x() * kWarps + warp_index(); flat < rows;
                 flat += 1LL * gpu::grid_x() * kWarps) {
    const int head = unsigned(flat) % args.heads, rank = unsigned(flat) / args.heads;
    const int row = rank < used.begin ? rank : rank + used.count();
    Element* target = static_cast<Element*>(args.output) + head * args.output_strides.head +
                      row * args.output_strides.row;
    for (int chunk = lane_index(); chunk < kChunks; chunk += kWarpSize)
      gpu::store_global(target + chunk * kChunk, {});
    if (args.lse && lane_index() == 0) args.lse[1LL * head * args.tokens + row] = minus_infinity();
  }
}
