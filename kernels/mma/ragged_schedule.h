// Deals out the tiles of a ragged batch. Every block reads the lengths itself, so no kernel has to
// run first. Adjacent blocks do the same for adjacent heads, whose keys lie side by side.
//
// Either a block takes one tile, or all tiles' steps are laid end to end and cut into equal runs,
// one for each block of a head. A tile that is cut leaves its parts to mma/ragged_merge.h.
#pragma once

#include "mma/scheduler.h"

struct RaggedSettings {
  DEVICE bool cuts_tiles() const { return whole_keys < 1 << 30; }

  int runs;        // 0 gives each tile a block
  int tile_cost;   // the steps that starting and ending a tile is taken to cost
  int most_cost;   // of one tile, so that the total stays within kMostCost
  int whole_keys;  // a tile with no more keys is not cut
};

class RaggedSchedule {
 public:
  DEVICE RaggedSchedule(const AttentionArgs& args, const Schedule& schedule,
                        const RaggedSettings& settings)
      : args_(args), schedule_(schedule), settings_(settings) {}

  // The whole block calls this and `still_holds`.
  DEVICE void start() {
    settings_.runs ? start_run() : find_tile();
    gpu::sync_block();
  }

  // Whether the lengths are what `start` read. It can only tell where each thread read one.
  DEVICE bool still_holds() const {
    if (gpu::thread_index() == 0) memory().changed = !settings_.runs || args_.batch > NTHREADS;
    const Sequence now = Sequence::ragged(args_, lesser(gpu::thread_index(), args_.batch - 1));
    gpu::sync_shared();
    if (now.q_len != read_.q_len || now.kv_len != read_.kv_len ||
        now.row_start != read_.row_start || now.key_start != read_.key_start)
      memory().changed = true;
    gpu::sync_shared();
    return !gpu::uniform(memory().changed);
  }

  DEVICE static Piece& piece(int turn) { return memory().pieces[turn % 2]; }

  // Prepares the piece after this turn's, which can be read after the next barrier.
  DEVICE void look_ahead(int turn) const {
    if (gpu::thread_index() != NTHREADS - 1) return;
    const Piece& last = piece(turn);
    piece(turn + 1).exists = false;
    if (settings_.runs)
      walk(piece(turn + 1), demand_of(last.sequence), last.tile + 1, last.end_cost);
  }

 private:
  static constexpr unsigned kMostCost = 1u << 30;

  struct Memory {
    Piece pieces[2];
    unsigned warp_costs[kWarps];
    unsigned total, run_length;
    int changed;
  };
  static_assert(!RAGGED_BATCH || sizeof(Memory) <= kScheduleBytes);

  DEVICE static Memory& memory() { return *reinterpret_cast<Memory*>(gpu::shared_memory()); }

  DEVICE unsigned run() const { return schedule_.heads.quotient(gpu::block_x()); }
  DEVICE int packed_heads() const { return PACK_HEADS ? schedule_.group.value : 1; }
  DEVICE int tile_count(const Sequence& sequence) const {
    return ceil_div(sequence.q_len * packed_heads(), TILE_Q);
  }

  DEVICE KeyRange keys_of(const Sequence& sequence, int tile) const {
    auto row = [&](int index) { return PACK_HEADS ? schedule_.group.quotient(index) : index; };
    const int last = lesser(int(row(tile * TILE_Q + TILE_Q - 1)), sequence.q_len - 1);
    const KeyRange keys = sequence.keys_seen_by_any(row(tile * TILE_Q), last);
    return keys.empty() ? KeyRange{0, 0} : keys;
  }

  // A block for each tile

  // Counting each sequence's tiles as one more than its whole ones needs no sum over the batch.
  DEVICE int first_tile(int batch) const {
    const unsigned row = clamped(args_.query_offsets[batch], 0, args_.tokens);
    return batch + row * packed_heads() / TILE_Q;
  }

  DEVICE void find_tile() const {
    if (warp_index() != 0) return;
    // The last tile comes first, because under a causal mask it takes longest.
    const int number = schedule_.heads.quotient(gpu::grid_x() - 1 - gpu::block_x());
    int batch = 0;
    for (int count = args_.batch; count > 1;) {
      const int stride = ceil_div(count, kWarpSize), probe = lane_index() * stride;
      const bool reached = probe < count && first_tile(batch + probe) <= number;
      const int skipped = gpu::warp_max(reached ? probe : 0);
      batch += skipped, count = lesser(stride, count - skipped);
    }
    if (lane_index() != 0) return;
    Piece& found = piece(0);
    const Sequence sequence = Sequence::ragged(args_, batch);
    const int tile = number - first_tile(batch);
    found.exists = tile >= 0 && tile < tile_count(sequence);
    if (found.exists) found = {sequence, tile * TILE_Q, keys_of(sequence, tile), 0, 1, true};
  }

  // Equal runs

  // All the tiles of a sequence are taken to cost what its middle one does.
  struct Demand {
    Sequence sequence;
    unsigned tiles;
    unsigned cost;       // of each
    unsigned divisible;  // the last units of that cost, among which the tile's steps are shared
  };

  DEVICE Demand demand_of(const Sequence& sequence) const {
    const unsigned tiles = tile_count(sequence);
    const int keys = keys_of(sequence, tiles / 2).count(), steps = ceil_div(keys, NBATCH_FA);
    const unsigned cost = clamped(steps + settings_.tile_cost, 1, settings_.most_cost);
    return {sequence, tiles, cost, keys > settings_.whole_keys ? lesser(unsigned(steps), cost) : 1};
  }

  // Only offsets that are out of order can reach the limit.
  DEVICE static unsigned plus(unsigned a, unsigned b) { return lesser(a + b, kMostCost); }

  DEVICE void start_run() {
    const int each = ceil_div(args_.batch, NTHREADS), first = gpu::thread_index() * each;
    read_ = Sequence::ragged(args_, lesser(first, args_.batch - 1));
    const Demand first_demand = demand_of(read_);
    unsigned own = first < args_.batch ? first_demand.tiles * first_demand.cost : 0;
    NO_UNROLL for (int batch = first + 1; batch < lesser(first + each, args_.batch); ++batch) {
      const Demand demand = demand_of(Sequence::ragged(args_, batch));
      own = plus(own, demand.tiles * demand.cost);
    }

    unsigned before = 0, warp_cost = own, total = 0;
    UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const unsigned other = gpu::shuffle_xor(int(warp_cost), distance);
      if (lane_index() & distance) before = plus(before, other);
      warp_cost = plus(warp_cost, other);
    }
    if (lane_index() == 0) memory().warp_costs[warp_index()] = warp_cost;
    if (gpu::thread_index() == 0) piece(0).exists = false;
    gpu::sync_block();
    UNROLL for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == warp_index()) before = plus(before, total);
      total = plus(total, memory().warp_costs[warp]);
    }

    const unsigned run_length = ceil_div(total, settings_.runs), begin = run() * run_length;
    if (begin < before || begin >= plus(before, own)) return;
    memory().total = total, memory().run_length = run_length;
    walk(piece(0), first_demand, 0, before);
  }

  // Finds the run's first piece from a tile on, which starts at `position` among all the costs.
  DEVICE void walk(Piece& found, Demand demand, unsigned tile, unsigned position) const {
    const unsigned length = memory().run_length, total = memory().total;
    const unsigned begin = run() * length, end = lesser(begin + length, total);
    NO_UNROLL for (; position < end; tile = 0) {
      if (position < begin) {
        const unsigned passed = lesser((begin - position) / demand.cost, demand.tiles);
        tile += passed, position += passed * demand.cost;
      }
      if (tile >= demand.tiles) {
        if (demand.sequence.batch + 1 == args_.batch) return;
        demand = demand_of(Sequence::ragged(args_, demand.sequence.batch + 1));
        continue;
      }
      const unsigned tile_end = position + demand.cost, tile_begin = tile_end - demand.divisible;
      if (tile_begin >= end) return;

      // Long and short tiles take turns, so that a run costs about what was assumed.
      const int number = tile % 2 ? tile / 2 : demand.tiles - 1 - tile / 2;
      const KeyRange keys = keys_of(demand.sequence, number);
      const int steps = ceil_div(keys.count(), NBATCH_FA);
      const float unit_steps = steps * gpu::reciprocal(demand.divisible);
      auto key_at = [&](unsigned place) {
        if (place >= tile_end) return keys.end;
        const int step = (greater(place, tile_begin) - tile_begin) * unit_steps + 0.5f;
        return step < steps ? keys.begin + step * NBATCH_FA : keys.end;
      };
      int part = 0, parts = 1;
      if (tile_begin < begin || lesser(tile_end, total) > end) {
        const int first_run = tile_begin / length;
        part = run() - first_run, parts = (lesser(tile_end, total) - 1) / length - first_run + 1;
      }
      const KeyRange own{key_at(begin), key_at(end)};
      found = {demand.sequence, number * TILE_Q, own, part, parts, true, tile, tile_end};
      return;
    }
  }

  const AttentionArgs& args_;
  const Schedule& schedule_;
  const RaggedSettings& settings_;
  Sequence read_ = {};  // the first that this thread read
};
