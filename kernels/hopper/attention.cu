// Flash attention for Hopper: a persistent grid of warp-specialised blocks, on TMA and wgmma.
#include "hopper/consumer.h"
#include "hopper/dense_merge.h"
#include "hopper/producer.h"
#include "hopper/ragged_merge.h"

DEVICE void init_barriers() {
  Shared& s = shared();
  s.query_ring.init(kConsumerWarps);
  s.key_ring.init(kConsumerWarps, kConvertsKeys ? kConverterWarps : 1);
  s.value_ring.init(kConsumerWarps, kConvertsValues ? kConverterWarps : 1);
  if (kConvertsKeys) s.stored_key_ring.init(kConverterWarps);
  if (kConvertsValues) s.stored_value_ring.init(kConverterWarps);
  s.tile_ring.init(kConsumerWarps + kFollowingWarps);
  UNROLL for (sm90a::Barrier& landed : s.padded_values) landed.init(1);
  if (kQueuesTiles) s.nearly_loaded.init(1);
}

// A launch passes plain integers, which are the fields of Settings.
#define SETTINGS_PARAMETERS                                                           \
  int section_heads, unsigned group, unsigned group_multiplier, unsigned group_shift, \
      unsigned box_keys, unsigned box_multiplier, unsigned box_shift, int whole_tiles, int splits
#define SETTINGS                                                                                  \
  Settings {                                                                                      \
    section_heads, {group, group_multiplier, group_shift}, {box_keys, box_multiplier, box_shift}, \
        whole_tiles, splits                                                                       \
  }

KERNEL(NTHREADS, OCCUPANCY)
tuner_hopper_forward(const __grid_constant__ AttentionArgs args,
                     const __grid_constant__ sm90a::TensorMap query,
                     const __grid_constant__ sm90a::TensorMap key,
                     const __grid_constant__ sm90a::TensorMap value,
                     const __grid_constant__ sm90a::TensorMap output, SETTINGS_PARAMETERS) {
  const Settings settings = SETTINGS;
  if (gpu::thread_index() == 0) {
    init_barriers();
  } else if (gpu::thread_index() == kWarpSize) {
    query.prefetch();
    key.prefetch();
    value.prefetch();
    output.prefetch();
  }
  sm90a::publish_barriers<CLUSTER>();
  gpu::let_next_kernel_start();

  // Only the producer waits: the others touch no memory before it has given them a tile.
  const int warpgroup = uniform(warp_index() / 4);
  if (warpgroup == 0) {
    sm90a::shrink_registers<kProducerRegisters>();
    gpu::wait_for_previous_kernel();
    produce(args, settings, {query, key, value, output});
  } else if (CONVERTERS && warpgroup == 1) {
    sm90a::shrink_registers<kBackgroundRegisters>();
    convert_blocks(uniform(warp_index() % 4));
  } else {
    sm90a::grow_registers<kConsumerRegisters>();
    Consumer(args, output, warpgroup - kFirstConsumer).run();
  }
}

#if RAGGED_BATCH
KERNEL(kPlanThreads, 1)
tuner_hopper_plan(const __grid_constant__ AttentionArgs args, int blocks, int split_fill,
                  int streaming_percent, int cached_keys, int team_blocks) {
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  if (gpu::block_x() > 0) return clear_unused_rows(args, gpu::block_x() - 1, gpu::grid_x() - 1);
  Schedule::Planner(args, {blocks, split_fill, streaming_percent, cached_keys, team_blocks}).run();
}

KERNEL(kMergeWarps* kWarpSize, 1) tuner_hopper_merge(const __grid_constant__ AttentionArgs args) {
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  merge_rows(args);
}
#endif

#if SPLITS_LAST
KERNEL(kMergeWarps* kWarpSize, 1)
tuner_hopper_merge_last(const __grid_constant__ AttentionArgs args, SETTINGS_PARAMETERS) {
  merge_last_tiles(args, SETTINGS);
}
#endif

#if DTYPE == DTYPE_FP32
KERNEL(kHalvingWarps* kWarpSize, 2) tuner_hopper_halve(const __grid_constant__ AttentionArgs args) {
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  halve_blocks(args);
}
#endif

#if SKIP_BLOCKS
KERNEL(1024, 1)
tuner_hopper_mask_blocks(const __grid_constant__ AttentionArgs args, int offset, int teams,
                         int parts) {
  summarise_mask<KeptBits>(args, offset, teams, parts);
  if (gpu::block_x() == 0 && gpu::thread_index() == 0) dense_queue(args).value = 0;
}
#endif
