// Brings each step's inputs into shared memory, kStages - 1 steps ahead of their use.
#pragma once

#include "mma/backward/mask_tile.h"
#include "mma/backward/staged.h"
#include "mma/backward/workspace.h"

using StagedKeys = StagedPair<NBATCH_FA>;
using StagedRows = StagedPair<TILE_Q>;
using SharedScores = SharedMatrix<NBATCH_FA, TILE_Q>;

// Shared memory holds the scratch, dS, P if teams share it, the inputs that stay, and the stages.
constexpr int kGradientsOffset = kScratchBytes;
constexpr int kWeightsOffset =
    kGradientsOffset + (kGradientsReplaceBias ? 0 : SharedScores::kBytes);
constexpr int kInputsOffset = kWeightsOffset + (TEAM_WARPS > 1 ? SharedScores::kBytes : 0);

struct StepInputs {
  StagedKeys::First::Matrix keys;
  StagedKeys::Second::Matrix values;
  StagedRows::First::Matrix queries;
  StagedRows::Second::Matrix output_gradients;
  const TileTerms* terms;
  MaskTile mask;
};

// With kComputesTerms no kernel has run before, and the block finds the rows' terms itself.
template <class Walk, bool kComputesTerms = false>
class Pipeline {
 public:
  DEVICE Pipeline(const BackwardArgs& args, const Workspace& workspace, const Walk& walk)
      : args_(args),
        workspace_(workspace),
        walk_(walk),
        ahead_(walk.first),
        keys_(resident()),
        rows_(resident()) {
    if (!walk.holds(ahead_)) return;
    if (!Walk::kMovesKeys) copy_keys(resident());
    if (!Walk::kMovesRows) copy_rows(resident());
    gpu::commit_copies();
    UNROLL for (int stage = 0; stage < kStages - 1; ++stage) fill(stage);
    if constexpr (kParts == 2) {
      gpu::wait_for_copies<kStages - 1>();
      if (!Walk::kMovesKeys) keys_.split();
      if (!Walk::kMovesRows) rows_.split();
    }
  }

  // The next step's inputs. Every warp has finished the step before by the time that this returns.
  DEVICE StepInputs wait() {
    if constexpr (kStages == 1) {
      gpu::sync_block();
      fill(0);
    }
    gpu::wait_for_copies<greater(kStages - 2, 0)>();
    char* const base = stage_base(stage_);
    if (Walk::kMovesRows) rows_ = StagedRows(base + kRowsOffset);
    if (Walk::kMovesKeys) keys_ = StagedKeys(base + kKeysOffset);
    if constexpr (kParts == 2) {
      if (Walk::kMovesRows) rows_.split();
      if (Walk::kMovesKeys) keys_.split();
    } else {
      gpu::sync_block();
    }
    if constexpr (kStages > 1) {
      fill(stage_ == 0 ? kStages - 1 : stage_ - 1);
      stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    }
    return {keys_.first.matrix,
            keys_.second.matrix,
            rows_.first.matrix,
            rows_.second.matrix,
            terms(rows_.first.matrix.base),
            {base}};
  }

 private:
  static constexpr int kStages = Walk::kStages;
  static constexpr int kKeysBytes = StagedKeys::kBytes;
  static constexpr int kRowsBytes = StagedRows::kBytes + sizeof(TileTerms);
  static constexpr int kResidentBytes =
      (Walk::kMovesKeys ? 0 : kKeysBytes) + (Walk::kMovesRows ? 0 : kRowsBytes);
  // A stage holds the mask, and then whichever inputs move.
  static constexpr int kRowsOffset = MaskTile::kBytes;
  static constexpr int kKeysOffset = kRowsOffset + (Walk::kMovesRows ? kRowsBytes : 0);
  static constexpr int kStageBytes = kKeysOffset + (Walk::kMovesKeys ? kKeysBytes : 0);

  DEVICE static char* resident() { return gpu::shared_memory() + kInputsOffset; }
  DEVICE static char* stage_base(int stage) {
    return resident() + kResidentBytes + stage * kStageBytes;
  }
  DEVICE static TileTerms* terms(char* rows) {
    return reinterpret_cast<TileTerms*>(rows + StagedRows::kBytes);
  }

  DEVICE void fill(int stage) {
    if (walk_.holds(ahead_)) {
      char* const base = stage_base(stage);
      if constexpr (MASK != MASK_NONE) MaskTile{base}.copy_in(args_, ahead_);
      if (Walk::kMovesKeys) copy_keys(base + kKeysOffset);
      if (Walk::kMovesRows) copy_rows(base + kRowsOffset);
      walk_.advance(ahead_);
    }
    gpu::commit_copies();
  }

  DEVICE void copy_keys(char* base) const {
    const KeyRange kept = walk_.kept_keys(args_, ahead_);
    const Range from_first{kept.begin - ahead_.first_key, kept.end - ahead_.first_key};
    auto source = [&](const void* tensor, const RowStrides& strides) {
      const unsigned head = ahead_.kv_head, key = ahead_.first_key;
      return static_cast<const Element*>(tensor) +
             ahead_.sequence(args_).key_offset(strides, head, key);
    };
    const RowStrides &keys = args_.key_strides, &values = args_.value_strides;
    StagedKeys(base).first.copy(source(args_.key, keys), keys.row, from_first);
    StagedKeys(base).second.copy(source(args_.value, values), values.row, from_first);
  }

  DEVICE void copy_rows(char* base) const {
    const Range kept{0, ahead_.rows(args_)};
    auto source = [&](const void* tensor, const RowStrides& strides) {
      const unsigned head = ahead_.head, row = ahead_.first_row;
      return static_cast<const Element*>(tensor) +
             ahead_.sequence(args_).row_offset(strides, head, row);
    };
    const RowStrides &queries = args_.query_strides, &gradients = args_.output_gradient_strides;
    StagedRows(base).first.copy(source(args_.query, queries), queries.row, kept);
    StagedRows(base).second.copy(source(args_.output_gradient, gradients), gradients.row, kept);

    if constexpr (kComputesTerms) {
      constexpr int kLanes = NTHREADS >= 8 * TILE_Q ? 8 : NTHREADS >= 4 * TILE_Q ? 4 : 2;
      terms(base)->template compute<NTHREADS, kLanes>(args_, ahead_);
    } else {
      const auto* stored = reinterpret_cast<const Words<4>*>(&workspace_.terms(args_, ahead_));
      UNROLL for (int first = 0; first < sizeof(TileTerms) / 16; first += NTHREADS) {
        if (const unsigned i = first + gpu::thread_index(); i < sizeof(TileTerms) / 16)
          gpu::copy_async(reinterpret_cast<Words<4>*>(terms(base)) + i, stored + i, true);
      }
    }
  }

  const BackwardArgs& args_;
  const Workspace& workspace_;
  const Walk& walk_;
  Step ahead_;  // the next step to be copied
  int stage_ = 0;
  StagedKeys keys_;
  StagedRows rows_;
};
