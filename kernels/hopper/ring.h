// A ring of buffers between the warps that write them and those that read them.
#pragma once

#include "common/numbers.h"
#include "common/sm90a_async.h"

// Each side counts the buffers that it has passed, and gives that count as `turn`. With kBlocks
// above 1 every block of the cluster writes a share of each buffer into all of them.
template <int kStages, int kBlocks>
class Ring {
 public:
  DEVICE static int stage(unsigned turn) { return turn % kStages; }

  DEVICE void init(int reading_warps, int writing_warps = 1) {
    UNROLL for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(writing_warps);
      empty_[stage].init(kBlocks * reading_warps);
    }
  }

  // Waits until the buffer is free, and returns the barrier that announces its new content.
  DEVICE sm90a::Barrier& claim(unsigned turn) {
    empty_[stage(turn)].wait(lap(turn) ^ 1);
    return full_[stage(turn)];
  }

  DEVICE void await(unsigned turn) { full_[stage(turn)].wait(lap(turn)); }

  // A whole warp calls this.
  DEVICE void release(unsigned turn) {
    if constexpr (kBlocks == 1) {
      empty_[stage(turn)].arrive_as_warp();
    } else {
      if (lane_index() < kBlocks) empty_[stage(turn)].arrive_in_block(lane_index());
    }
  }

  DEVICE void release_as_thread(unsigned turn) { empty_[stage(turn)].arrive(); }

  // A block must not end while another may still signal its barriers.
  DEVICE void drain(unsigned turn) {
    if constexpr (kBlocks > 1) {
      for (int i = 0; i < kStages; ++i) claim(turn + i);
    }
  }

 private:
  DEVICE static int lap(unsigned turn) { return turn / kStages % 2; }

  sm90a::Barrier full_[kStages], empty_[kStages];
};
