// Flash attention on fused multiply-adds alone, in fp32, for CUDA and HIP.
#include "common/unused_rows.h"
#include "simt/mask.h"
#include "simt/products.h"
#include "simt/softmax.h"

DEVICE void attend(const AttentionArgs& args, const Tile& tile, KeySource source, int splits) {
  Shared& shared = *reinterpret_cast<Shared*>(gpu::shared_memory());
  const KeyRange keys = tile.keys_to_visit(args, splits);
  Pipeline pipeline(args, tile, source, keys, shared);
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

#if RAGGED_BATCH
DEVICE void attend_ragged(const AttentionArgs& args, KeySource source, int splits) {
  clear_unused_rows(args);
  const BlockPlace place(args, splits);
  if (!place.is_spare()) attend(args, Tile(place), source, splits);
}
#endif

#if PAGED_KEYS
KERNEL(NTHREADS, OCCUPANCY)
tuner_simt_paged(const AttentionArgs args, int splits, unsigned page_size, unsigned multiplier,
                 unsigned shift) {
  attend_ragged(args, PagedKeys{{page_size, multiplier, shift}}, splits);
}
#elif RAGGED_BATCH
KERNEL(NTHREADS, OCCUPANCY) tuner_simt_packed(const AttentionArgs args, int splits) {
  attend_ragged(args, ConsecutiveKeys{}, splits);
}
#else
KERNEL(NTHREADS, OCCUPANCY)
tuner_simt_forward(const AttentionArgs args, int splits, int heads_together) {
  attend(args, Tile(BlockPlace(args, splits, heads_together)), ConsecutiveKeys{}, splits);
}
#endif

KERNEL(kMergeThreads, 1) tuner_simt_merge(const AttentionArgs args, int splits, int lanes) {
  merge_splits<kMergeThreads>(args, splits, lanes);
}
