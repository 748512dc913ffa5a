// How the parameters divide a block's work. tuner/families/mma_shape.py has the same arithmetic.
//
// A block owns TILE_Q query rows and takes NBATCH_FA keys a step, in matrix tiles of 16x16. Its
// warps divide the rows first. Where they outnumber the row tiles, the warps that share rows form
// a team: each takes its own part of every step's keys, and the epilogue joins them.
//
// A wide head's output would overflow a warp's registers. COLUMN_WARPS warps then form the same
// scores, and each keeps its own share of the columns of every slice of V.
//
// A block may hold BLOCK_HEADS adjacent heads, each with warps of its own that are divided in this
// way. The heads are copied together, so that narrow heads still move whole cache lines.
#pragma once

#include "common/features.h"
#include "common/halves.h"

CONSTEXPR bool on_amd() { return MATRIX >= MATRIX_GFX11; }

constexpr int kWarps = NTHREADS / kWarpSize;
constexpr int kShares = BLOCK_HEADS * COLUMN_WARPS;  // of a row of the block's output
constexpr int kTeams = lesser(kWarps / kShares, TILE_Q / 16);
constexpr int kTeamWarps = kWarps / kShares / kTeams;
constexpr int kRowTiles = TILE_Q / 16 / kTeams;         // for each warp
constexpr int kKeyTiles = NBATCH_FA / 16 / kTeamWarps;  // for each warp and step
static_assert(kShares * kTeams * kTeamWarps * kWarpSize == NTHREADS);
static_assert(kRowTiles * kTeams * 16 == TILE_Q && kKeyTiles * kTeamWarps * 16 == NBATCH_FA);

DEVICE int team_index() { return kTeams == 1 ? 0 : warp_index() / (kShares * kTeamWarps); }
DEVICE int warp_head() { return warp_index() / (COLUMN_WARPS * kTeamWarps) % BLOCK_HEADS; }
DEVICE int column_share() { return warp_index() / kTeamWarps % COLUMN_WARPS; }
DEVICE int rank_in_team() { return warp_index() % kTeamWarps; }
DEVICE int warp_first_row() { return team_index() * kRowTiles * 16; }
DEVICE int warp_first_key() { return rank_in_team() * kKeyTiles * 16; }

#if FP8_KEYS == FP8_NONE
using KeyElement = Element;
#else
using KeyElement = unsigned char;
#endif

// On NVIDIA's cards FP8 stays in bytes in shared memory, and is read two tiles at a time. On AMD's
// it passes through registers anyway, and is widened on its way in.
constexpr bool kBytesInShared = FP8_KEYS != FP8_NONE && !on_amd();
constexpr int kColumnStep = kBytesInShared ? 32 : 16;

// Heads are padded with zeros to whole tiles, and pass through shared memory in slices.
constexpr int kKeyDim = round_up(HEAD_DIM, kColumnStep), kKeyWidth = lesser(TILES, kKeyDim);
constexpr int kValueWidth = lesser(TILES, round_up(V_HEAD_DIM, COLUMN_WARPS* kColumnStep));
constexpr int kValueDim = round_up(V_HEAD_DIM, COLUMN_WARPS == 1 ? kColumnStep : kValueWidth);
constexpr int kKeySlices = ceil_div(kKeyDim, kKeyWidth);
constexpr int kValueSlices = ceil_div(kValueDim, kValueWidth);
constexpr int kShareDim = kValueDim / COLUMN_WARPS, kShareWidth = kValueWidth / COLUMN_WARPS;
static_assert(kKeyWidth % kColumnStep == 0 && kShareWidth % kColumnStep == 0);

// Where one slice holds all of a latent K, V is read from it and not copied.
constexpr bool kValuesInKeys = LATENT_VALUES && kKeySlices == 1 && kValueDim <= kKeyDim;
constexpr int kSlices = kKeySlices + (kValuesInKeys ? 0 : kValueSlices);  // copied in a step

// The elements in 16 bytes, which is what a thread moves at a time.
constexpr int kChunk = 16 / sizeof(Element);

// Shared memory starts with a ragged batch's schedule. All that follows serves one tile.
constexpr int kScheduleBytes = RAGGED_BATCH ? 256 : 0;
DEVICE char* tile_memory() { return gpu::shared_memory() + kScheduleBytes; }
