// The kernel after a ragged launch, which joins the parts of split tiles. A warp takes a row at a
// time.
#pragma once

#include "hopper/ragged_workspace.h"

DEVICE void merge_listed_row(const AttentionArgs& args, const Listed& listed, unsigned number) {
  const Sequence sequence = listed.sequence;
  const unsigned group = PACK_HEADS ? args.heads / args.kv_heads : 1, rows = sequence.q_len * group;
  const int head = number / rows * group + number % group, row = number % rows / group;
  const Partial* parts = RaggedWorkspace::of(args).partials(args) + listed.first_partial;
  merge_row<kWarpSize>(args, sequence, {head, row}, parts + number * listed.splits, listed.splits);
}

DEVICE void merge_rows(const AttentionArgs& args) {
  RaggedWorkspace& workspace = RaggedWorkspace::of(args);
  int next = 0;
  for (unsigned number = gpu::block_x() * kMergeWarps + warp_index();
       number < workspace.merged_rows; number += gpu::grid_x() * kMergeWarps) {
    const Listed* listed =
        find_listed(workspace.to_merge(args), workspace.merged_sequences, next, number);
    merge_listed_row(args, *listed, number - listed->first);
  }
}
