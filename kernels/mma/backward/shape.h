// How the parameters divide a step. tuner/families/mma_backward_shape.py has the same arithmetic.
//
// A step meets NBATCH_FA keys with TILE_Q queries, in matrix tiles of 16x16. Its scores are
// transposed, with a row for each key, so that they are the left factors of dV and dK as they lie.
//
// Teams of TEAM_WARPS warps divide the keys. A team's warps divide the queries of the scores, and
// then the columns of dK and dV. To save registers the scores can be formed in several PASSES.
#pragma once

#include "common/halves.h"

constexpr bool kOnAmd = MATRIX >= MATRIX_GFX11;

constexpr int kWarps = NTHREADS / kWarpSize, kTeams = kWarps / TEAM_WARPS;
constexpr int kStepKeyTiles = NBATCH_FA / 16, kStepQueryTiles = TILE_Q / 16;
constexpr int kPassQueryTiles = kStepQueryTiles / PASSES;
constexpr int kScoringWarps = lesser(TEAM_WARPS, kPassQueryTiles);  // of a team
constexpr int kKeyTiles = kStepKeyTiles / kTeams;                   // for each warp
constexpr int kQueryTiles = kPassQueryTiles / kScoringWarps;        // for each such warp and pass
static_assert(kTeams * TEAM_WARPS * kWarpSize == NTHREADS && kKeyTiles * kTeams * 16 == NBATCH_FA);
static_assert(kQueryTiles * kScoringWarps * PASSES * 16 == TILE_Q);

DEVICE int rank_in_team() { return warp_index() % TEAM_WARPS; }
// Wide heads may leave room for fewer tiles of scores than the warps that dK and dV need.
DEVICE bool forms_scores() { return kScoringWarps == TEAM_WARPS || rank_in_team() < kScoringWarps; }
DEVICE int first_key_tile() { return kTeams == 1 ? 0 : warp_index() / TEAM_WARPS * kKeyTiles; }
DEVICE int first_query_tile(int pass) {
  return pass * kPassQueryTiles + rank_in_team() * kQueryTiles;
}

// Heads are padded with zeros to whole tiles.
constexpr int kKeyDim = round_up(HEAD_DIM, 16), kValueDim = round_up(V_HEAD_DIM, 16);

// One of kWays equal shares of a head. Where the tiles do not divide evenly the last shares
// move back and overlap the others, so that a product needs no test.
template <int kColumns, int kWays>
struct ColumnShare {
  static constexpr int kDim = kColumns, kAllTiles = ceil_div(kDim, 16);
  static constexpr int kTiles = ceil_div(kAllTiles, kWays);
  static constexpr bool kIsEven = kTiles * kWays == kAllTiles;

  DEVICE int first_tile() const {
    return kIsEven ? rank * kTiles : lesser(rank * kTiles, kAllTiles - kTiles);
  }
  // How many of its first tiles belong to another share.
  DEVICE int repeated() const { return kIsEven ? 0 : rank * kTiles - first_tile(); }

  int rank;
};

// dQ is divided among all the warps, in the grid that takes the fewest products and reads.
CONSTEXPR int query_gradient_warps_down() {
  int best = 1, least = 1 << 30;
  for (int down = 1; down <= kWarps; ++down) {
    if (kWarps % down != 0 || kStepQueryTiles % down != 0) continue;
    const int rows = kStepQueryTiles / down, columns = ceil_div(kKeyDim / 16, kWarps / down);
    const int cost = rows * columns + rows + columns;
    if (cost <= least) best = down, least = cost;
  }
  return best;
}

static_assert(kParts == 1 || PASSES == 1, "the scores of a step share one scale");
