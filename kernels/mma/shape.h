// How the parameters divide a block's work. tuner/families/mma_shape.py has the same arithmetic.
//
// A block owns TILE_Q query rows and takes NBATCH_FA keys a step, in matrix tiles of 16x16. Its
// warps divide the rows first. Where they outnumber the row tiles, the warps that share rows form
// a team: each takes its own part of every step's keys, and the epilogue joins them.
//
// A block may hold BLOCK_HEADS adjacent heads, each with warps of its own that are divided in this
// way. The heads are copied together, so that narrow heads still move whole cache lines.
#pragma once

#include "common/numbers.h"

CONSTEXPR bool on_amd() { return MATRIX >= MATRIX_GFX11; }

constexpr int kWarps = NTHREADS / kWarpSize;
constexpr int kTeams = lesser(kWarps / BLOCK_HEADS, TILE_Q / 16);
constexpr int kTeamWarps = kWarps / BLOCK_HEADS / kTeams;
constexpr int kRowTiles = TILE_Q / 16 / kTeams;         // for each warp
constexpr int kKeyTiles = NBATCH_FA / 16 / kTeamWarps;  // for each warp and step
static_assert(BLOCK_HEADS * kTeams * kTeamWarps * kWarpSize == NTHREADS);
static_assert(kRowTiles * kTeams * 16 == TILE_Q && kKeyTiles * kTeamWarps * 16 == NBATCH_FA);

DEVICE int team_index() { return kTeams == 1 ? 0 : warp_index() / (BLOCK_HEADS * kTeamWarps); }
DEVICE int warp_head() { return warp_index() / kTeamWarps % BLOCK_HEADS; }
DEVICE int rank_in_team() { return warp_index() % kTeamWarps; }
DEVICE int warp_first_row() { return team_index() * kRowTiles * 16; }
DEVICE int warp_first_key() { return rank_in_team() * kKeyTiles * 16; }

// Heads are padded with zeros to whole tiles, and pass through shared memory in slices.
constexpr int kKeyDim = round_up(HEAD_DIM, 16), kValueDim = round_up(V_HEAD_DIM, 16);
constexpr int kKeyWidth = lesser(TILES, kKeyDim), kValueWidth = lesser(TILES, kValueDim);
constexpr int kKeySlices = ceil_div(kKeyDim, kKeyWidth);
constexpr int kValueSlices = ceil_div(kValueDim, kValueWidth);

// The elements in 16 bytes, which is what a thread moves at a time.
constexpr int kChunk = 16 / sizeof(Element);

// The matrix units multiply Halves. An fp32 value is two of them: a high part and a remainder.
#if DTYPE == DTYPE_FP32
using Half = Fp16;
constexpr int kParts = 2;
#else
using Half = Element;
constexpr int kParts = 1;
#endif
