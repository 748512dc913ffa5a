// Reads one cell of a mask, a few rows by 16 keys, for the summary of common/mask_blocks.h.
#pragma once

#include "common/mask.h"

constexpr int kCellKeys = 16;

// A plane is the rows and keys of one batch entry and head. Those that share it have one number.
DEVICE int mask_heads(const AttentionArgs& args) { return args.mask_strides.head ? args.heads : 1; }
DEVICE int mask_plane(const AttentionArgs& args, int batch, int head) {
  return (args.mask_strides.batch ? batch : 0) * mask_heads(args) +
         (args.mask_strides.head ? head : 0);
}

// A bit for each of a cell's keys in one row.
DEVICE unsigned cell_bits(const Words<4>& booleans) {
  unsigned bits = 0;
  UNROLL for (int i = 0; i < 4; ++i) {
    const unsigned bytes = booleans.at[i];
    const unsigned nonzero = ((bytes & 0x7f7f7f7f) + 0x7f7f7f7f | bytes) & 0x80808080;
    bits |= nonzero * 0x00204081 >> 28 << 4 * i;
  }
  return bits;
}

// What some elements of a cell hold. Bit r of a set of rows is the row whose number is r modulo 32.
struct CellFindings {
  bool visible = false;      // one is true, or above the lowest float
  bool changes = false;      // one is not true, or not 0
  unsigned low_rows = 0;     // the rows with one that is the lowest float
  unsigned proper_rows = 0;  // those with one beside which the lowest float has no weight
};

class MaskCell {
 public:
  DEVICE MaskCell(const AttentionArgs& args, const Sequence& sequence, int head, int first_key)
      : args_(args), sequence_(sequence), head_(head), first_key_(first_key) {}

  // The rows whose band reaches the cell.
  DEVICE RowRange rows() const {
    if (first_key_ >= sequence_.kv_len) return {0, 0};
    return sequence_.rows_seeing_any(first_key_, last_key());
  }

  // `bits` is one of the classes of common/mask_bits.h.
  template <class Bits>
  DEVICE void read(RowRange rows, CellFindings& found, const Bits& bits) const {
    if (last_key() - first_key_ + 1 == kCellKeys && mask_is_aligned(args_, 16)) {
      read<kWordsInFlight / kWords>(rows, found, bits, [&](const MaskElement* row) {
        return *reinterpret_cast<const Words<kWords>*>(row + first_key_);
      });
    } else {
      read<sizeof(MaskElement) == 4 ? 1 : 2>(rows, found, bits,
                                             [&](const MaskElement* row) { return gathered(row); });
    }
  }

 private:
  static constexpr int kWords = kCellKeys * sizeof(MaskElement) / 4, kWordsInFlight = 16;
  static constexpr int kElementBits = 8 * sizeof(MaskElement), kInWord = 32 / kElementBits;

  // A bias's height is how far its bits, at the top of a word, lie below those of -inf. It rises
  // with the value among negative numbers, and is great for all others and for every NaN.
  static constexpr bool kIsFp16 = MASK == MASK_BIAS && DTYPE == DTYPE_FP16;
  static constexpr unsigned kMinusInfinity = kIsFp16 ? 0xfc000000u : 0xff800000u;
  static constexpr unsigned kLowestHeight = 1u << 16;  // in fp32, bf16's lowest counts too
  static constexpr unsigned kProperHeight = 1u << 27;  // -16384 in fp16, and -2^112 otherwise

  DEVICE int last_key() const { return lesser(first_key_ + kCellKeys, sequence_.kv_len) - 1; }

  template <int kRowsInFlight, class Bits, class Load>
  DEVICE void read(RowRange rows, CellFindings& found, const Bits& bits, Load load) const {
    NO_UNROLL for (int first = rows.begin; first < rows.end; first += kRowsInFlight) {
      auto row = [&](int i) { return lesser(first + i, rows.end - 1); };
      Words<kWords> loaded[kRowsInFlight];
      UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
        loaded[i] = load(mask_row(args_, sequence_, head_, row(i)));
      }
      UNROLL for (int i = 0; i < kRowsInFlight; ++i) {
        note(loaded[i], row(i), found);
        if constexpr (Bits::kIsKept) *bits.at(args_, row(i), first_key_) = cell_bits(loaded[i]);
      }
    }
  }

  // The mask's last key stands in for those past it.
  DEVICE Words<kWords> gathered(const MaskElement* row) const {
    Words<kWords> words = {};
    const MaskElement* element = row + first_key_ * args_.mask_strides.key;
    UNROLL for (int i = 0; i < kCellKeys; ++i) {
      words.at[i / kInWord] |= bits_of(*element) << i % kInWord * kElementBits;
      if (i < last_key() - first_key_) element += args_.mask_strides.key;
    }
    return words;
  }

  DEVICE static unsigned bits_of(unsigned char attend) { return attend; }
  DEVICE static unsigned bits_of(float bias) { return gpu::to_bits(bias); }
  template <class Half>
  DEVICE static unsigned bits_of(Half bias) {
    return bias.bits;
  }

  DEVICE void note(const Words<kWords>& words, int row, CellFindings& found) const {
    unsigned any = 0;
    if constexpr (MASK == MASK_BOOL) {
      unsigned borrows = 0;  // only a word with a byte of 0 sets the top bit of a byte here
      UNROLL for (unsigned word : words.at) {
        any |= word;
        borrows |= (word - 0x01010101u) & ~word;
      }
      found.visible |= any != 0;
      found.changes |= (borrows & 0x80808080u) != 0;
    } else {
      // A key outside the row's band must not make the row count as proper.
      const KeyRange seen = sequence_.keys_seen_by(row);
      const unsigned in_band = (1u << lesser(seen.end - first_key_, kCellKeys)) -
                               (1u << greater(seen.begin - first_key_, 0));
      unsigned highest = 0, least_finite = ~0u;
      UNROLL for (int i = 0; i < kCellKeys; ++i) {
        if (!(in_band >> i & 1)) continue;
        const unsigned bits = words.at[i / kInWord] >> i % kInWord * kElementBits
                                                           << (32 - kElementBits);
        any |= bits;
        highest = greater(highest, kMinusInfinity - bits);
        least_finite = lesser(least_finite, kMinusInfinity - bits - 1);  // -inf wraps round
      }
      found.visible |= highest > kLowestHeight;
      found.changes |= any << 1 != 0;  // -0 is neutral too
      found.low_rows |= unsigned(least_finite < kLowestHeight) << row % 32;
      found.proper_rows |= unsigned(highest > kProperHeight) << row % 32;
    }
  }

  const AttentionArgs& args_;
  const Sequence& sequence_;
  int head_, first_key_;
};
