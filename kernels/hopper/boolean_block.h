// A thread's share of a block of a boolean mask, as a bit for each of its scores. Read by the lanes
// that need them, the bytes would take as long as both products.
#pragma once

#include "hopper/mask_rows.h"

class MaskBlock : MaskRows {
 public:
  // Make this before Q K^T starts.
  DEVICE MaskBlock(const MaskRows& rows, bool, const KeptBits& kept = {}) : MaskRows(rows) {
    if (!wanted_) return;
#if KEEPS_MASK_BITS
    load(kept);
#else
    if (STAGES_MASK && source() == Source::kChunks) stage_chunks();
#endif
  }

  // Call this while Q K^T runs.
  DEVICE void prepare() {
    if (!wanted_ || source() == Source::kElements) return;
    if (source() == Source::kOneRow) return vote_on_one_row();
    if (STAGES_MASK) gpu::wait_for_copies<0>();
    UNROLL for (int round = 0; round < kRounds; ++round) {
      const int both = chunk_bits(round, 0) | chunk_bits(round, 1) << 16;
      bits_[round] =
          own_bits([&](int chunk) { return gpu::shuffle(both, lane_index() / 4 * 4 + chunk); });
    }
  }

  // Adjacent bits become predicates in one instruction.
  DEVICE void apply(Scores& scores) const {
    if (!wanted_) return;
    if (source() == Source::kElements) return apply_one_by_one(scores, 1);
    UNROLL for (int round = 0; round < kRounds; ++round) {
      UNROLL for (int bit = 0; bit < 32; ++bit) {
        const int chunk = 4 * round + bit % 8 / 2;
        const int i = 8 * chunk + bit / 8 % 2 * 4 + bit / 16 * 2 + bit % 2;
        if (i < kKeys / 2 && !(bits_[round] & 1u << bit)) scores[i] = minus_infinity();
      }
    }
  }

 private:
  enum class Source { kKeptBits, kOneRow, kChunks, kElements };

  DEVICE Source source() const {
    if (KEEPS_MASK_BITS) return Source::kKeptBits;
    if (is_padding_mask(args_)) return Source::kOneRow;
    return is_in_chunks() ? Source::kChunks : Source::kElements;
  }

  // A row that does not exist sees every key. It has no bits, and stray ones would sway the
  // rounding of its warp's other rows.
  DEVICE void load(const MaskBits& kept) {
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
    if (STAGES_MASK) return cell_bits(staged_row(lane_row(half))[chunk_number(round)]);
    return cell_bits(*chunk(row(half), round));
  }

  DEVICE void vote_on_one_row() {
    const MaskElement* elements = row(0);
    UNROLL for (int round = 0; round < kRounds; ++round) {
      unsigned votes[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        const int key = lesser(key_ + (2 * round + i) * kWarpSize + lane_index(), args_.kv_len - 1);
        votes[i] = sm90a::ballot(elements[key * args_.mask_strides.key]);
      }
      bits_[round] = own_bits(
          [&](int chunk) { return (votes[chunk / 2] >> chunk % 2 * 16 & 0xffff) * 0x10001; });
    }
  }

  // `both_rows` gives the 16 bits of each of the thread's rows in one of four chunks. Byte 2h + g
  // of the result has the thread's columns from 8g on in row h, two for each chunk.
  template <class BothRows>
  DEVICE static unsigned own_bits(BothRows both_rows) {
    unsigned own = 0;
    UNROLL for (int chunk = 0; chunk < 4; ++chunk) {
      own |= (unsigned(both_rows(chunk)) >> lane_column() & 0x03030303) << 2 * chunk;
    }
    return own;
  }

  unsigned loaded_[kRounds][2], bits_[kRounds];
};
