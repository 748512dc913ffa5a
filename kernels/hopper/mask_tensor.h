// A thread's share of a block of the mask tensor, in the layout of its scores.
//
// An aligned mask is read in chunks of 16 bytes. With STAGED_MASK a warp copies its rows into
// shared memory while Q K^T runs, which hides their latency and takes no registers. Booleans are
// then kept as bits; read by the lanes that need them, their bytes would take as long as both
// products. With SKIP_BLOCKS the summary has made those bits already, of any boolean mask.
#pragma once

#include "common/mask.h"
#include "hopper/layout.h"

class MaskBlock {
 public:
  // Make this before Q K^T starts.
  DEVICE MaskBlock(const AttentionArgs& args, const Tile& tile, int warp_row, int key, bool wanted,
                   const KeptBits& kept = {})
      : args_(args), tile_(tile), warp_row_(warp_row), key_(key), wanted_(wanted) {
#if KEEPS_MASK_BITS
    if (wanted) load_bits(kept);
#elif STAGES_MASK
    if (!is_in_chunks()) return;
    UNROLL for (int i = 0; i < 2 * kRounds; ++i) {
      gpu::copy_async(staged(i / 2, i % 2), chunk(i / 2, i % 2), true);
    }
    gpu::commit_copies();
#endif
  }

  // Call this while Q K^T runs.
  DEVICE void prepare() {
    if (!is_in_chunks()) return;
    if (STAGES_MASK) gpu::wait_for_copies<0>();
    if constexpr (MASK == MASK_BOOL) {
      UNROLL for (int round = 0; round < kRounds; ++round) {
        bits_[round] = own_bits(chunk_bits(round, 0) | chunk_bits(round, 1) << 16);
      }
    }
  }

  DEVICE void apply(Scores& scores) const {
    if (MASK == MASK_NONE || !wanted_) return;
    if (is_in_chunks()) return MASK == MASK_BOOL ? apply_bits(scores) : apply_staged(scores);
    const bool in_pairs =
        MASK != MASK_BOOL && !STAGES_MASK && mask_is_aligned(args_, sizeof(Pair)) && is_whole();
    const int lane_key = key_ + lane_column();
    UNROLL for (int half = 0; half < 2; ++half) {
      const MaskElement* elements = row(half);
      if (in_pairs) {
        UNROLL for (int i = 2 * half; i < kKeys / 2; i += 4) {
          const Pair pair = *reinterpret_cast<const Pair*>(elements + lane_key + column_of(i));
          scores[i] = Scoring::masked(scores[i], mask_bias(pair.at[0]));
          scores[i + 1] = Scoring::masked(scores[i + 1], mask_bias(pair.at[1]));
        }
      } else {
        UNROLL for (int i = 0; i < kKeys / 2; ++i) {
          const int key = lesser(lane_key + column_of(i), args_.kv_len - 1);
          if (half_of(i) != half) continue;
          scores[i] = Scoring::masked(scores[i], mask_bias_at(args_, elements, key));
        }
      }
    }
  }

 private:
  using Pair = Vector<MaskElement, 2>;
  static constexpr int kChunkKeys = 16 / sizeof(MaskElement);
  static constexpr int kRounds =
      ceil_div(kMaskChunks, 4);  // the four lanes of a row share its chunks

  DEVICE bool is_whole() const { return key_ + kKeys <= args_.kv_len; }
  DEVICE bool is_in_chunks() const {
    if (KEEPS_MASK_BITS) return wanted_;
    return (MASK == MASK_BOOL || STAGES_MASK) && wanted_ && mask_is_aligned(args_, 16) &&
           (is_whole() || args_.kv_len % kChunkKeys == 0);
  }

  DEVICE const MaskElement* row(int half) const {
    const int row = clamped(warp_row_ + lane_row(half), 0, args_.q_len - 1);
    return mask_row(args_, tile_.sequence(args_), tile_.head, row);
  }

  DEVICE static int chunk_number(int round) {
    const int number = 4 * round + lane_index() % 4;
    return 4 * round + 3 < kMaskChunks ? number : lesser(number, kMaskChunks - 1);
  }

  // A row's last chunk stands in for those past its end, whose keys are hidden anyway.
  DEVICE const Words<4>* chunk(int round, int half) const {
    const unsigned key = lesser(key_ + chunk_number(round) * kChunkKeys, args_.kv_len - kChunkKeys);
    return reinterpret_cast<const Words<4>*>(row(half) + key);
  }

  DEVICE static Words<4>* staged_row(int row) {
#if STAGES_MASK
    return shared().masks[consumer_warp()][row];
#else
    return nullptr;
#endif
  }
  DEVICE static Words<4>* staged(int round, int half) {
    return staged_row(lane_row(half)) + chunk_number(round);
  }

  // A row that does not exist sees every key. It has no bits, and stray ones would sway the
  // rounding of its warp's other rows.
  DEVICE void load_bits(const MaskBits& kept) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const unsigned row = warp_row_ + lane_row(half);
      const CellBits* cells = kept.at(args_, row, key_);
      UNROLL for (int round = 0; round < kRounds; ++round) {
        loaded_[round][half] = row < unsigned(args_.q_len) ? cells[chunk_number(round)] : 0xffff;
      }
    }
  }

  DEVICE unsigned chunk_bits(int round, int half) const {
    if (KEEPS_MASK_BITS) return loaded_[round][half];
    return cell_bits(STAGES_MASK ? *staged(round, half) : *chunk(round, half));
  }

  // The four lanes of a row each hold a chunk of both their rows, and trade for the bits of their
  // own scores. Byte 2h + g then has row h's columns from 8g on, two for each chunk. Adjacent bits
  // become predicates in one instruction.
  DEVICE static unsigned own_bits(unsigned chunk) {
    unsigned own = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      const unsigned theirs = gpu::shuffle(int(chunk), lane_index() / 4 * 4 + i);
      own |= (theirs >> lane_column() & 0x03030303) << 2 * i;
    }
    return own;
  }

  DEVICE void apply_bits(Scores& scores) const {
    UNROLL for (int round = 0; round < kRounds; ++round) {
      UNROLL for (int bit = 0; bit < 32; ++bit) {
        const int chunk = 4 * round + bit % 8 / 2;
        const int i = 8 * chunk + bit / 8 % 2 * 4 + bit / 16 * 2 + bit % 2;
        if (i < kKeys / 2 && !(bits_[round] & 1u << bit)) scores[i] = minus_infinity();
      }
    }
  }

  DEVICE static void apply_staged(Scores& scores) {
    gpu::sync_warp();
    const Words<4>* chunks = staged_row(lane_index() % 16) + lane_index() / 16;
    UNROLL for (int first = 0; first < kKeys / 2; first += 8) {
      const Words<4> biases = gpu::load_matrices(chunks + first / 4);
      UNROLL for (int i = 0; i < 8; ++i) {
        scores[first + i] = Scoring::masked(scores[first + i], unpack<Element>(biases.at, i));
      }
    }
  }

  const AttentionArgs& args_;
  const Tile& tile_;
  const int warp_row_, key_;
  const bool wanted_;
  unsigned loaded_[kRounds][2], bits_[kRounds];
};
