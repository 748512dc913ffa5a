// The bias's gradient, which is dS summed over whatever the bias is broadcast to.
#pragma once

#include "mma/backward/scores.h"

// Where the kernel for dK and dV sends dS. tuner/families/mma_backward.py has the same values.
enum class MaskRoute {
  kNowhere,  // the gradient is not wanted, or has a kernel of its own
  kDirect,   // the bias is not broadcast, so dS is its gradient
  kAtomic,   // it is shared by heads or batch entries, which add to its MaskSums
};

class MaskGradientSender {
 public:
  DEVICE MaskGradientSender(const BackwardArgs& args, const Workspace& workspace, MaskRoute route)
      : args_(args), workspace_(workspace), route_(route) {}

  DEVICE void send(const Scores& gradients, const Step& step, MaskTile mask, int pass) const {
    if (is_direct()) {
      if (!kGradientsReplaceBias) replace_biases(mask, gradients, pass);
    } else if (MASK_GRADIENT && !ORDERED && route_ == MaskRoute::kAtomic) {
      MaskSums& sums = workspace_.mask_sums(args_, step);
      for_each_score_tile(pass, [&](int m, int n, int key_tile, int query_tile) {
        sums.tile[key_tile][query_tile].add(gradients.tile[m][n]);
      });
    }
  }

  // Follows a barrier after the step's last pass.
  DEVICE void finish_step(const Step& step, MaskTile mask) const {
    if (is_direct()) mask.copy_out<false>(args_, step);
  }

  // Rows that see none of the block's keys have a gradient of 0 there.
  DEVICE void clear_skipped(const KeyWalk& walk) const {
    if (!is_direct() || gpu::block_y() > 0) return;
    Step step = walk.first;
    for (int i = 0; i < group_size(args_); ++i, ++step.head) {
      for (step.first_row = 0; step.rows(args_) > 0; step.first_row += TILE_Q) {
        if (!walk.rows.holds(step.first_row)) MaskTile{}.copy_out<true>(args_, step);
      }
    }
  }

 private:
  DEVICE bool is_direct() const { return MASK_GRADIENT && route_ == MaskRoute::kDirect; }

  const BackwardArgs& args_;
  const Workspace& workspace_;
  MaskRoute route_;
};

// One tile of the gradient, summed in registers over a MaskWalk.
class MaskGradient {
 public:
  DEVICE void add(const Scores& gradients, int pass) {
    Scores::for_each([&](int m, int n, int i, int, int) {
      sums_[pass].tile[m][n][i] += gradients.tile[m][n][i];
    });
  }

  // Goes through shared memory, where the rows or the keys are summed if they are broadcast too.
  DEVICE void store(const BackwardArgs& args, const Step& step) const {
    auto* const tile = reinterpret_cast<float (*)[NBATCH_FA + 1]>(gpu::shared_memory());
    gpu::sync_block();
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      for_each_score_tile(pass, [&](int m, int n, int key_tile, int query_tile) {
        Sums<1, 1>::for_each([&](int, int, int i, int key, int row) {
          tile[16 * query_tile + row][16 * key_tile + key] = sums_[pass].tile[m][n][i];
        });
      });
    }
    gpu::sync_block();

    const MaskStrides& strides = args.mask_gradient_strides;
    const int rows = strides.row ? lesser(step.rows(args), TILE_Q) : 1;
    const int keys = strides.key ? lesser(step.keys(args), NBATCH_FA) : 1;
    for (int i = gpu::thread_index(); i < rows * keys; i += NTHREADS) {
      const int row = i / keys, key = i % keys;
      float total = 0;
      NO_UNROLL for (int down = 0; down < (strides.row ? 1 : TILE_Q); ++down) {
        float of_row = 0;
        NO_UNROLL for (int along = 0; along < (strides.key ? 1 : NBATCH_FA); ++along) {
          of_row += tile[row + down][key + along];
        }
        total += of_row;
      }
      mask_gradient_at(args, step)[row * strides.row + key] = rounded_to<MaskElement>(total);
    }
  }

 private:
  Scores sums_[PASSES];
};
