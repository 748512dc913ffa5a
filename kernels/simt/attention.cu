// Flash attention on fused multiply-adds alone, in fp32, for CUDA and HIP.
#include "simt/mask.h"
#include "simt/products.h"
#include "simt/softmax.h"

KERNEL(NTHREADS, OCCUPANCY) attention(const AttentionArgs args, int splits, int heads_together) {
  Shared& shared = *reinterpret_cast<Shared*>(gpu::shared_memory());
  const Tile tile(args, splits, heads_together);
  const KeyRange keys = tile.keys_to_visit(args, splits);
  Pipeline pipeline(args, tile, keys, shared);
  load_query(args, tile, shared);
  const Mask mask(args, tile, shared);
  Softmax softmax;
  Output output = {};

  NO_UNROLL for (int key = first_step_key(keys); key < keys.end; key += NBATCH_FA) {
    Scores scores = {};
    multiply(scores, shared, pipeline, key);
    mask.apply(scores, key);
    softmax.step(scores);
    share_weights(scores, shared);
    accumulate(output, softmax.shrink(), shared, pipeline, key);
  }

  softmax.finish(args, tile, splits, output);
}

KERNEL(kMergeThreads, 1) merge(const AttentionArgs args, int splits, int lanes) {
  merge_splits<kMergeThreads>(args, splits, lanes);
}
