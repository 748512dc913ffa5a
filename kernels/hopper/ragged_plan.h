// Pieces of the kernel before a ragged launch. Its first block reads the lengths and plans the
// work, as ragged_queues.h or ragged_runs.h says. The other blocks clear the unused rows.
#pragma once

#include "hopper/ragged_workspace.h"

constexpr int kPlanThreads = 256;

// Starting and ending a tile takes about as long as this many blocks of keys.
constexpr int kTileOverhead = ceil_div(256, kKeys);

struct PlanSettings {
  int blocks;             // of the main kernel
  int split_fill;         // a tile may take about this fraction of a block's time; 0 never splits
  int streaming_percent;  // of the blocks that the second queue's share of the work would give it
  int cached_keys;        // how many keys, with their values, may count on L2
  int team_blocks;        // how many tiles the sequence with the most rows should have
};

// What a sequence asks for. One past the end of the batch asks for nothing.
struct Demand {
  DEVICE Demand(const AttentionArgs& args, int batch)
      : sequence(Sequence::ragged(args, lesser(batch, args.batch - 1))),
        exists(batch < args.batch) {
    const int group = PACK_HEADS ? args.heads / args.kv_heads : 1;
    rows = exists ? sequence.q_len * group : 0;
    const int tile_tokens = ceil_div(lesser(rows, kTileRows), group);
    const int band = lesser(sequence.band_last, sequence.kv_len) - sequence.band_first;
    tiles = ceil_div(rows, kTileRows) * head_units(args);
    blocks = 1 + lesser(unsigned(sequence.kv_len), unsigned(band) + tile_tokens) / kKeys;
  }

  Sequence sequence;
  bool exists;
  int rows;  // of a head, as tiles count them
  unsigned tiles;
  int blocks;  // of keys in its longest tile, at most
};

// Hands the block's threads one sequence each, until all have been seen.
class Demands {
 public:
  DEVICE explicit Demands(const AttentionArgs& args)
      : args_(args), first_(args, gpu::thread_index()) {}

  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    Demand demand = first_;
    NO_UNROLL for (int next = kPlanThreads;; next += kPlanThreads) {
      visit(demand);
      if (next >= args_.batch) return;
      demand = Demand(args_, next + gpu::thread_index());
    }
  }

 private:
  const AttentionArgs& args_;
  const Demand first_;
};

// A sum over the block's threads. Atomic additions would be slower, since shared memory has none of
// 64 bits, and would number things differently from run to run.
struct RunningTotal {
  // The whole block calls this. It returns the total so far and the values of the lower threads.
  DEVICE unsigned long long add(unsigned long long value) {
    __shared__ unsigned long long of_warps[kPlanThreads / kWarpSize];
    const unsigned long long through = sm90a::running_sum(value);
    gpu::sync_block();
    if (lane_index() == kWarpSize - 1) of_warps[warp_index()] = through;
    gpu::sync_block();
    unsigned long long before = total + through - value;
    UNROLL for (int warp = 0; warp < kPlanThreads / kWarpSize; ++warp) {
      before += warp < warp_index() ? of_warps[warp] : 0;
      total += of_warps[warp];
    }
    return before;
  }

  unsigned long long total = 0;
};

// Lists the split sequences for ragged_merge.h, and finds room for their partial results.
class MergeList {
 public:
  // The whole block calls this. It returns the entry for the main kernel, less `first` and `count`.
  DEVICE Listed add(const AttentionArgs& args, const Demand& demand, int splits) {
    const unsigned rows = splits > 1 ? demand.rows * head_units(args) : 0;
    const unsigned long long before = rows_and_sequences_.add(1ULL * rows << 32 | (rows > 0));
    const int first_partial = partials_.add(1ULL * rows * splits);
    const Listed listed{unsigned(before >> 32), rows, splits, first_partial, 0, demand.sequence};
    if (rows > 0) RaggedWorkspace::of(args).to_merge(args)[unsigned(before)] = listed;
    return listed;
  }

  DEVICE void close(const AttentionArgs& args) const {
    if (gpu::thread_index() > 0) return;
    RaggedWorkspace::of(args).merged_sequences = unsigned(rows_and_sequences_.total);
    RaggedWorkspace::of(args).merged_rows = rows_and_sequences_.total >> 32;
  }

 private:
  RunningTotal rows_and_sequences_, partials_;
};

// As common/unused_rows.h, for `part` of `parts` blocks. They are few, so no lane may idle.
DEVICE void clear_unused_rows(const AttentionArgs& args, int part, int parts) {
  constexpr int kChunks = V_HEAD_DIM / 8;
  const RowRange used = Sequence::used_rows(args);
  const long long chunks = 1LL * (args.tokens - used.count()) * args.heads * kChunks;
  for (long long i = part * kPlanThreads + gpu::thread_index(); i < chunks;
       i += parts * kPlanThreads) {
    const unsigned flat = i / kChunks, head = flat % args.heads, rank = flat / args.heads;
    const int row = rank < used.begin ? rank : rank + used.count();
    Element* target = static_cast<Element*>(args.output) + head * args.output_strides.head +
                      row * args.output_strides.row;
    reinterpret_cast<Words<4>*>(target)[i % kChunks] = {};
    if (args.lse && i % kChunks == 0) args.lse[1LL * head * args.tokens + row] = minus_infinity();
  }
}
