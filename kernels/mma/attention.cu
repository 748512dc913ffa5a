// Flash attention on the matrix units of NVIDIA and AMD GPUs. Start reading at shape.h.
#include "common/unused_rows.h"
#include "mma/epilogue.h"
#include "mma/masking.h"
#include "mma/ragged_merge.h"
#include "mma/ragged_schedule.h"

// Computes one tile, and calls `while_loading` once its first inputs are on their way.
template <class Action>
DEVICE void attend(const AttentionArgs& args, const Schedule& schedule, Work& work,
                   Action while_loading) {
  QueryTile query(args, work);
  Masking masking(args, work);
  Padding padding(work);
  Steps steps(args, schedule, work);

  // Asking L2 for the first inputs while the previous kernel is still finishing keeps the memory
  // bus from resting between two short kernels. A ragged batch has done so in its own way.
  if constexpr (!RAGGED_BATCH) {
    if (starts_early(schedule)) {
      query.prefetch(work);
      Pipeline(args, work, padding, steps).prefetch();
      masking.prefetch(args, work);
    }
    gpu::wait_for_previous_kernel();
    gpu::let_next_kernel_start();
  }

  // A loop must know the padding before its first load, in order to skip it. A single step has
  // nothing to skip, so it reads the padding mask while its inputs are on their way.
  query.start(work);
  if (!work.one_step && is_padding_mask(args)) work.cover(padding.find(args, work));
  work.keys.begin = steps.from(work.keys.begin);
  Pipeline pipeline(args, work, padding, steps);
  pipeline.start();
  masking.start(args, work, steps);
  if (work.one_step && is_padding_mask(args)) padding.find(args, work);
  const Descales descales(args, work.batch, work.kv_head(warp_head()));
  while_loading();
  const Scoring scoring(args, descales);
  Softmax softmax(scoring.deferred_scale(), work.one_step);
  const Dropout dropout(args);
  Output output;
  query.wait();

  NO_UNROLL for (int key = work.keys.begin, next; work.one_step || key < work.keys.end;
                 key = next) {
    Scores scores;
    next = steps.from(key + NBATCH_FA);
    pipeline.begin_step(key);
    multiply_keys(scores, query, pipeline);
    masking.apply(args, work, scoring, scores, key, steps, next);

    softmax.step(scores, output);
    drop_weights(work, dropout, scores, key);
    multiply_values(output, as_weights(scores), pipeline);

    if (work.one_step) break;
  }

  Epilogue(args, work, descales.output).write(output, softmax);
}

#if RAGGED_BATCH

DEVICE void attend_ragged(const AttentionArgs& args, const Schedule& schedule,
                          const RaggedSettings& settings, int prefetch_keys) {
  RaggedSchedule pieces(args, schedule, settings);

  // The previous kernel seldom changes the lengths or the table. A schedule that is made while it
  // runs may be wrong, but stays inside the tensors, and until it is confirmed is only used to ask
  // L2 for the first keys.
  NO_UNROLL for (bool early = kLaunchesOverlap && prefetch_keys > 0;; early = false) {
    if (!early) gpu::wait_for_previous_kernel();
    pieces.start();
    if (!early) break;
    if (pieces.piece(0).exists) {
      const Work work(args, schedule, pieces.piece(0));
      QueryTile(args, work).prefetch(work);
      prefetch_rows(args, work, prefetch_keys);
    }
    gpu::wait_for_previous_kernel();
    if (pieces.still_holds()) break;
  }
  gpu::let_next_kernel_start();
  if (settings.cuts_tiles() && gpu::thread_index() == 0)
    RunResults(args).first_piece() = pieces.piece(0);

  NO_UNROLL for (int turn = 0; gpu::uniform(pieces.piece(turn).exists); ++turn) {
    Work work(args, schedule, pieces.piece(turn));
    attend(args, schedule, work, [&] { pieces.look_ahead(turn); });
    gpu::sync_block();
  }
  clear_unused_rows(args);
}

KERNEL(NTHREADS, OCCUPANCY)
tuner_mma_ragged(const AttentionArgs args, unsigned heads, unsigned heads_multiplier,
                 unsigned heads_shift, unsigned group, unsigned group_multiplier,
                 unsigned group_shift, unsigned page_size, unsigned page_size_multiplier,
                 unsigned page_size_shift, int runs, int tile_cost, int most_cost, int whole_keys,
                 int prefetch_keys) {
  Schedule schedule{{heads, heads_multiplier, heads_shift}, {group, group_multiplier, group_shift}};
  schedule.page_size = {page_size, page_size_multiplier, page_size_shift};
  attend_ragged(args, schedule, {runs, tile_cost, most_cost, whole_keys}, prefetch_keys);
}

KERNEL(kMergeThreads, 1)
tuner_mma_merge_runs(const AttentionArgs args, unsigned heads, unsigned heads_multiplier,
                     unsigned heads_shift, unsigned group, unsigned group_multiplier,
                     unsigned group_shift) {
  merge_runs(args, {heads, heads_multiplier, heads_shift}, {group, group_multiplier, group_shift});
}

#else

DEVICE void attend_dense(const AttentionArgs& args, const Schedule& schedule) {
  Work work(args, schedule);
  if (work.batch >= unsigned(args.batch)) return;  // the last section may be short
  // Following a summary slows the loop by a tenth, so a tile that it would not help has its own.
  if (kSkipsBlocks && schedule.summary >= 0) {
    QueryTile(args, work).prefetch(work);
    gpu::wait_for_previous_kernel();
    if (Steps(args, schedule, work).finds_structure()) {
      work.skips = true;
      return attend(args, schedule, work, [] {});
    }
  }
  attend(args, schedule, work, [] {});
}

// A launch passes plain integers, which are the fields of a Schedule.
#define DENSE_ENTRY(name, blocks, one_step)                                                       \
  KERNEL(NTHREADS, blocks)                                                                        \
  name(const AttentionArgs args, unsigned heads, unsigned heads_multiplier, unsigned heads_shift, \
       unsigned group, unsigned group_multiplier, unsigned group_shift, int section_shift,        \
       int split_keys, unsigned early_blocks) {                                                   \
    const Divisor by_heads{heads, heads_multiplier, heads_shift};                                 \
    const Divisor by_group{group, group_multiplier, group_shift};                                 \
    attend_dense(args, {by_heads, by_group, section_shift, split_keys, early_blocks, one_step});  \
  }

// Where one step holds all the keys, the loop and its state fall away and far more blocks fit.
// OCCUPANCY then applies to the entry point without a loop, and the other serves longer keys.
#if ONE_STEP
DENSE_ENTRY(tuner_mma_forward_in_one_step, OCCUPANCY, true)
DENSE_ENTRY(tuner_mma_forward, 1, false)
#elif MASK_BLOCKS && MASK != MASK_NONE
MASK_BLOCKS_ENTRY(tuner_mma_mask_blocks)

KERNEL(NTHREADS, OCCUPANCY)
tuner_mma_forward_by_blocks(const AttentionArgs args, unsigned heads, unsigned heads_multiplier,
                            unsigned heads_shift, unsigned group, unsigned group_multiplier,
                            unsigned group_shift, int section_shift, int split_keys,
                            unsigned early_blocks, int summary) {
  const Divisor by_heads{heads, heads_multiplier, heads_shift};
  const Divisor by_group{group, group_multiplier, group_shift};
  attend_dense(args, {by_heads, by_group, section_shift, split_keys, early_blocks, false, summary});
}
#else
DENSE_ENTRY(tuner_mma_forward, OCCUPANCY, false)
#endif

KERNEL(kMergeThreads, 1) tuner_mma_merge(const AttentionArgs args, int splits, int lanes) {
  merge_splits<kMergeThreads>(args, splits, lanes);
}

#endif
