// Balances any ragged batch: sequences that are too long are split evenly, and blocks take tiles
// from queues, the longest first.
#pragma once

#include "hopper/ragged_plan.h"

// A tile with few rows waits for memory, and one with many for the matrix units. Each kind has its
// own queue, so that some blocks can be at the one while the others are at the other.
enum QueueKind { kComputing, kStreaming };

// A counting sort. Each queue has kRanks classes, each of them a quarter of an octave of lengths.
class QueuePlanner {
 public:
  DEVICE QueuePlanner(const AttentionArgs& args, const PlanSettings& settings)
      : args_(args), settings_(settings), demands_(args) {}

  DEVICE void run() {
    __shared__ int places[2 * kRanks];
    const int thread = gpu::thread_index();
    if (thread < 2 * kRanks) places[thread] = 0;
    weigh();
    demands_.for_each([&](const Demand& demand) {
      if (demand.exists) sm90a::add(places[class_of(demand)], 1);
    });
    gpu::sync_block();
    const int start = RunningTotal().add(thread < 2 * kRanks ? places[thread] : 0);
    if (thread < 2 * kRanks) places[thread] = start;

    MergeList merges;
    demands_.for_each([&](const Demand& demand) {
      Listed listed = merges.add(args_, demand, splits_of(demand));
      listed.count = demand.tiles * listed.splits;
      listed.section_heads = section_heads(demand);
      if (demand.exists) workspace().to_attend()[sm90a::add(places[class_of(demand)], 1)] = listed;
    });
    merges.close(args_);
    gpu::sync_block();
    number_tiles(places[kRanks - 1]);
  }

 private:
  static constexpr int kRanks = 64, kMostSplits = 32;

  DEVICE RaggedWorkspace& workspace() const { return RaggedWorkspace::of(args_); }

  DEVICE static QueueKind queue_of(const Demand& demand) {
    return demand.rows <= kConsumerRows / 2 ? kStreaming : kComputing;
  }

  // Adds up the batch's work, and decides how long a tile may be and how many blocks stream. A
  // split tile's parts each have over half of `most_blocks_`, which bounds the partial results.
  DEVICE void weigh() {
    unsigned long long own = 0, own_streaming = 0;
    demands_.for_each([&](const Demand& demand) {
      const unsigned long long work = 1ULL * demand.tiles * demand.blocks;
      own += work;
      own_streaming += queue_of(demand) == kStreaming ? work : 0;
    });
    RunningTotal all, streaming;
    all.add(own);
    streaming.add(own_streaming);
    const float each = float(all.total + 1) / settings_.blocks;
    most_blocks_ = 1.1f * each / settings_.split_fill;
    if (gpu::thread_index() > 0) return;
    workspace().queues.streaming_blocks =
        streaming.total / each * settings_.streaming_percent / 100;
  }

  DEVICE int splits_of(const Demand& demand) const {
    const int most = clamped(demand.blocks / kTileOverhead, 1, kMostSplits);
    return 1 + int(lesser(demand.blocks / most_blocks_, most - 1.0f));
  }

  DEVICE int class_of(const Demand& demand) const {
    const int rank = 4 * (gpu::log2(demand.blocks) - gpu::log2(splits_of(demand)));
    return queue_of(demand) * kRanks + kRanks - 1 - clamped(rank, 0, kRanks - 1);
  }

  DEVICE int section_heads(const Demand& demand) const {
    const int cached = settings_.cached_keys / greater(demand.sequence.kv_len, 1);
    return clamped(cached, 1, args_.kv_heads) * (head_units(args_) / args_.kv_heads);
  }

  DEVICE void number_tiles(int first_streaming) {
    auto& queues = workspace().queues;
    RunningTotal tiles;
    NO_UNROLL for (int first = 0; first <= args_.batch; first += kPlanThreads) {
      const int place = first + gpu::thread_index();
      Listed* listed = place < args_.batch ? workspace().to_attend() + place : nullptr;
      const unsigned before = tiles.add(listed ? listed->count : 0);
      if (listed) listed->first = before;
      if (place == first_streaming) {
        queues.end_tile[kComputing] = queues.next_tile[kStreaming].value = before;
      }
    }
    if (gpu::thread_index() > 0) return;
    queues.next_tile[kComputing].value = 0;
    queues.end_tile[kStreaming] = tiles.total;
    queues.first_streaming = first_streaming;
  }

  const AttentionArgs& args_;
  const PlanSettings& settings_;
  const Demands demands_;
  float most_blocks_;  // of a tile that is not split
};

class QueueSchedule {
 public:
  using Planner = QueuePlanner;

  DEVICE QueueSchedule(const AttentionArgs& args, const Settings& settings)
      : args_(args), settings_(settings) {
    // Neighbouring blocks share a path to memory, so those that stream are spread over the grid.
    const unsigned streaming = workspace().queues.streaming_blocks;
    join(gpu::block_x() * streaming % gpu::grid_x() < streaming ? kStreaming : kComputing);
  }

  // Sets the tile's place, or returns false when the work is done.
  DEVICE bool place(unsigned, Tile& tile) {
    for (auto& queues = workspace().queues;;) {
      const unsigned number = take_for_warp(queues.next_tile[queue_]);
      if (const Listed* listed = number < queues.end_tile[queue_] ? find(number) : nullptr) {
        place_in(*listed, number - listed->first, tile);
        return true;
      }
      if (has_changed_) return false;
      has_changed_ = true;
      join(queue_ == kStreaming ? kComputing : kStreaming);
    }
  }

  DEVICE static Range part(const Tile& tile) { return tile.even_part(); }

 private:
  DEVICE RaggedWorkspace& workspace() const { return RaggedWorkspace::of(args_); }

  DEVICE void join(QueueKind queue) {
    queue_ = queue;
    next_sequence_ = queue == kStreaming ? workspace().queues.first_streaming : 0;
  }

  DEVICE const Listed* find(unsigned number) {
    return find_listed(workspace().to_attend(), args_.batch, next_sequence_, number);
  }

  // A sequence's heads are taken a section at a time, and a section's rows from the last to the
  // first. Tiles that read the same keys are neighbours.
  DEVICE void place_in(const Listed& listed, unsigned number, Tile& tile) const {
    const unsigned row_tiles = listed.row_tiles(settings_), section_heads = listed.section_heads;
    const unsigned head_tiles = row_tiles * listed.splits;
    const unsigned first_unit = number / (section_heads * head_tiles) * section_heads;
    const unsigned width = lesser(section_heads, head_units(args_) - first_unit);
    const unsigned inside = number - first_unit * head_tiles, unit = first_unit + inside % width;
    tile.split = inside / width / row_tiles;
    listed.place(args_, settings_, unit, row_tiles - 1 - inside / width % row_tiles, tile);
  }

  const AttentionArgs& args_;
  const Settings& settings_;
  QueueKind queue_;
  int next_sequence_;
  bool has_changed_ = false;
};
