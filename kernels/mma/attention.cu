// Flash attention on the matrix units of NVIDIA and AMD GPUs. Start reading at shape.h.
#include "mma/epilogue.h"
#include "mma/masking.h"

DEVICE void attend(const AttentionArgs& args, const Schedule& schedule) {
  Work work(args, schedule);
  if (work.batch >= unsigned(args.batch)) return;  // the last section may be short
  QueryTile query(args, work);
  Masking masking(args, work);
  Padding padding(work);

  // Asking L2 for the first inputs while the previous kernel is still finishing keeps the memory
  // bus from resting between two short kernels.
  if (starts_early(schedule)) {
    query.prefetch(work);
    Pipeline(args, work, padding).prefetch();
    masking.prefetch(args, work);
  }
  gpu::wait_for_previous_kernel();
  gpu::let_next_kernel_start();

  // A loop must know the padding before its first load, in order to skip it. A single step has
  // nothing to skip, so it reads the padding mask while its inputs are on their way.
  query.start(work);
  if (!work.one_step && is_padding_mask(args)) work.cover(padding.find(args, work));
  Pipeline pipeline(args, work, padding);
  pipeline.start();
  masking.start(args, work);
  if (work.one_step && is_padding_mask(args)) padding.find(args, work);
  Softmax softmax(Scoring(args).deferred_scale(), work.one_step);
  const Dropout dropout(args);
  Output output;
  query.wait();

  NO_UNROLL for (int key = work.keys.begin; work.one_step || key < work.keys.end;
                 key += NBATCH_FA) {
    Scores scores;
    multiply_keys(scores, query, pipeline);
    masking.apply(args, work, scores, key);

    softmax.step(scores, output);
    drop_weights(work, dropout, scores, key);
    multiply_values(output, as_weights(scores), pipeline);

    if (work.one_step) break;
  }

  Epilogue(args, work).write(output, softmax);
}

// A launch passes plain integers, which are the fields of a Schedule.
#define ATTENTION_ENTRY(name, blocks, one_step)                                                   \
  KERNEL(NTHREADS, blocks)                                                                        \
  name(const AttentionArgs args, unsigned heads, unsigned heads_multiplier, unsigned heads_shift, \
       unsigned group, unsigned group_multiplier, unsigned group_shift, int section_shift,        \
       int split_keys, unsigned early_blocks) {                                                   \
    const Divisor by_heads{heads, heads_multiplier, heads_shift};                                 \
    const Divisor by_group{group, group_multiplier, group_shift};                                 \
    attend(args, {by_heads, by_group, section_shift, split_keys, early_blocks, one_step});        \
  }

// Where one step holds all the keys, the loop and its state fall away and far more blocks fit.
// OCCUPANCY then applies to the entry point without a loop, and `attention` serves longer keys.
#if ONE_STEP
ATTENTION_ENTRY(attention_in_one_step, OCCUPANCY, true)
ATTENTION_ENTRY(attention, 1, false)
#else
ATTENTION_ENTRY(attention, OCCUPANCY, false)
#endif

KERNEL(kMergeThreads, 1) merge(const AttentionArgs args, int splits, int lanes) {
  merge_splits<kMergeThreads>(args, splits, lanes);
}
