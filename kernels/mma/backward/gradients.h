// A warp's shares of dQ, dK and dV: the products that add to them, and their way out.
#pragma once

#include "mma/backward/scores.h"

// A lane's part of one row of a tile, rounded, in runs of adjacent columns. Together the lanes'
// runs fill whole sectors of memory. A whole warp makes these.
struct RowRuns {
  static constexpr int kRuns = !kOnAmd && sizeof(Element) == 4 ? 2 : 1;
  static constexpr int kRunColumns = kLaneColumns / kRuns;
  using Run = Words<kRunColumns * sizeof(Element) / 4>;

  DEVICE static int column(int run) {
    if (kOnAmd) return kLaneColumns * row_lane();
    return kRuns == 2 ? lane_column(2 * run) : row_lane() % 2 * 8 + row_lane() / 2 * 4;
  }

  DEVICE void round(const float* sums, int r, float factor) {
    float values[kLaneColumns];
    UNROLL for (int c = 0; c < kLaneColumns; ++c) values[c] = sums[register_of(r, c)] * factor;
    UNROLL for (int run = 0; run < kRuns; ++run) {
      runs[run] = pack_floats<kRunColumns, Element>(values + run * kRunColumns);
    }
    if constexpr (!kOnAmd && kRuns == 1) {  // neighbours swap a pair
      const bool odd = row_lane() % 2;
      const unsigned low = runs[0].at[0], high = runs[0].at[1];
      const unsigned other = gpu::shuffle_xor(int(odd ? low : high), 1);
      runs[0] = {odd ? other : low, odd ? high : other};
    }
  }

  Run runs[kRuns];
};

// Part of a head of a gradient in global memory, kDim columns wide.
template <int kDim>
struct GradientRows {
  // Stores `factor` times a row of tiles, but for the first `skipped`. A whole warp calls this.
  template <int kTiles>
  DEVICE void store(int tile_row, int tile_column, const float (&sums)[kTiles][kLaneValues],
                    float factor, int skipped) const {
    UNROLL for (int r = 0; r < kLaneRows; ++r) {
      RowRuns tiles[kTiles];
      UNROLL for (int n = 0; n < kTiles; ++n) tiles[n].round(sums[n], r, factor);
      const int row = 16 * tile_row + lane_row(r);
      if (row >= count) continue;
      UNROLL for (int run = 0; run < RowRuns::kRuns; ++run) {
        const int column = 16 * tile_column + RowRuns::column(run);
        Element* const target = first + row * stride + column;
        UNROLL for (int n = 0; n < kTiles; ++n) {
          if (n >= skipped && (kDim % 16 == 0 || column + 16 * n < kDim))
            *reinterpret_cast<RowRuns::Run*>(target + 16 * n) = tiles[n].runs[run];
        }
      }
    }
  }

  Element* first;
  long long stride;
  int count;  // the rows that exist from the first on
};

DEVICE GradientRows<HEAD_DIM> query_gradient_rows(const BackwardArgs& args, const Step& step) {
  const RowStrides& strides = args.query_gradient_strides;
  const long long offset = step.sequence(args).row_offset(strides, step.head, step.first_row);
  return {static_cast<Element*>(args.query_gradient) + offset, strides.row, step.rows(args)};
}

template <int kDim>
DEVICE GradientRows<kDim> rows_of_keys(const BackwardArgs& args, const Step& step, void* tensor,
                                       const RowStrides& strides) {
  const long long offset = step.sequence(args).key_offset(strides, step.kv_head, step.first_key);
  return {static_cast<Element*>(tensor) + offset, strides.row, step.keys(args)};
}

DEVICE GradientRows<HEAD_DIM> key_gradient_rows(const BackwardArgs& args, const Step& step) {
  return rows_of_keys<HEAD_DIM>(args, step, args.key_gradient, args.key_gradient_strides);
}

DEVICE GradientRows<V_HEAD_DIM> value_gradient_rows(const BackwardArgs& args, const Step& step) {
  return rows_of_keys<V_HEAD_DIM>(args, step, args.value_gradient, args.value_gradient_strides);
}

// kRowTiles tiles of rows, by one of kWays shares of the columns.
template <int kRowTiles, int kDim, int kWays>
struct GradientShare {
  using Columns = ColumnShare<round_up(kDim, 16), kWays>;

  DEVICE void store_to(GradientRows<kDim> rows, float factor) const {
    UNROLL for (int m = 0; m < kRowTiles; ++m) {
      rows.store(first_tile + m, columns.first_tile(), sums.tile[m], factor, columns.repeated());
    }
  }

  template <bool kAtomically, int kAllRowTiles, int kAllColumnTiles>
  DEVICE void send_to(StepSums<kAllRowTiles, kAllColumnTiles>& target) const {
    SumTile* const first = &target.tile[first_tile][columns.first_tile()];
    UNROLL for (int m = 0; m < kRowTiles; ++m) {
      UNROLL for (int n = 0; n < Columns::kTiles; ++n) {
        if (n < columns.repeated()) continue;
        SumTile& tile = first[m * kAllColumnTiles + n];
        kAtomically ? tile.add(sums.tile[m][n]) : tile.write(sums.tile[m][n]);
      }
    }
  }

  int first_tile;
  Columns columns;
  Sums<kRowTiles, Columns::kTiles> sums;
};

// dK, before the scale, and dV.
class KeyGradients {
 public:
  // Adds P^T dO and dS^T Q, over the queries of one pass.
  DEVICE void add(const RoundedWeights& weights, const RoundedGradients& gradients,
                  const StepInputs& in, int pass) {
    const int first = pass * kPassQueryTiles;
    multiply_add<kPassQueryTiles>(
        values_.sums, weights, in.output_gradients.from_tile(first, values_.columns.first_tile()));
    multiply_add<kPassQueryTiles>(keys_.sums, gradients,
                                  in.queries.from_tile(first, keys_.columns.first_tile()));
  }

  DEVICE void store(const BackwardArgs& args, const Workspace& workspace, const Step& step) const {
    if (KeyWalk::is_split()) {
      SplitSums& sums = workspace.split_sums(args, step, gpu::grid_y())[gpu::block_y()];
      keys_.send_to<false>(sums.keys);
      values_.send_to<false>(sums.values);
    } else {
      keys_.store_to(key_gradient_rows(args, step), args.scale);
      values_.store_to(value_gradient_rows(args, step), 1);
    }
  }

 private:
  GradientShare<kKeyTiles, HEAD_DIM, TEAM_WARPS> keys_{first_key_tile(), {rank_in_team()}};
  GradientShare<kKeyTiles, V_HEAD_DIM, TEAM_WARPS> values_{first_key_tile(), {rank_in_team()}};
};

// dQ, before the scale.
class QueryGradient {
 public:
  // Adds dS K, once every warp has stored its gradients.
  DEVICE void add(float gradients_unit, const StepInputs& in) {
    const SharedScores gradients = RoundedGradients::shared(gradients_unit);
    multiply_add<kStepKeyTiles>(share_.sums, transposed(gradients.from_tile(0, share_.first_tile)),
                                in.keys.from_tile(0, share_.columns.first_tile()));
  }

  DEVICE void store(const BackwardArgs& args, const Step& step) const {
    share_.store_to(query_gradient_rows(args, step), args.scale);
  }

  DEVICE void add_to(QuerySums& sums) const { share_.send_to<true>(sums); }

 private:
  static constexpr int kDown = query_gradient_warps_down(), kAcross = kWarps / kDown;
  static constexpr int kRowTiles = kStepQueryTiles / kDown;

  GradientShare<kRowTiles, HEAD_DIM, kAcross> share_{
      kDown == 1 ? 0 : warp_index() / kAcross * kRowTiles, {warp_index() % kAcross}};
};
