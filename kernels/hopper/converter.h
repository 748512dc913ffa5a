// Turns the blocks of an FP8 cache into what wgmma takes. Each converting warp takes slabs of 32
// keys, and first clears those of their values that no query sees.
#pragma once

#include "common/fp8.h"
#include "hopper/copies.h"

constexpr int kSlabKeys = 32;

// A lane's place in swizzled panels, from which it reaches others in one instruction. These warps
// have too few registers to keep an address for each, as the compiler would.
class Place {
 public:
  template <class Panels>
  DEVICE Place(Panels& panels, unsigned row, unsigned column)
      : offset_(panels.at(row, column) - static_cast<char*>(gpu::shared_memory())) {}

  // The bits of `rows` and `bytes` must be 0 in the place's own row and column.
  template <class Panels>
  DEVICE char* moved(const Panels&, unsigned rows, unsigned bytes) const {
    const unsigned flipped = rows % 8 * (Panels::kRowBytes + 16) ^ bytes % Panels::kRowBytes;
    const unsigned added =
        rows / 8 * 8 * Panels::kRowBytes + bytes / Panels::kRowBytes * Panels::kPanelBytes;
    return static_cast<char*>(gpu::shared_memory()) + (offset_ ^ flipped) + added;
  }

 private:
  unsigned offset_;
};

// Calls store(i, load(i)) for each i, with kAhead loads in flight.
template <int kCount, int kAhead, class Load, class Store>
DEVICE void pipelined(Load load, Store store) {
  decltype(load(0)) loaded[kAhead];
  UNROLL for (int i = 0; i < kCount + kAhead; ++i) {
    if (i >= kAhead) store(i - kAhead, loaded[i % kAhead]);
    if (i < kCount) loaded[i % kAhead] = load(i);
  }
}

// A lane turns 8 bytes into 16, so that neither its reads nor its writes meet in a bank.
template <class Wide, int kColumns>
DEVICE void widen_slab(Panels<kKeys, kColumns, 1>& stored, Panels<kKeys, kColumns>& wide,
                       unsigned first) {
  // The 16 lanes that read together take rows whose swizzles lie in different halves of the banks.
  const unsigned lane = lane_index(), row = first + lane / 8 % 2 * 4 + lane / 16;
  const Place source(stored, row, lane % 8 * 8), target(wide, row, lane % 8 * 8);
  auto rows = [](int i) { return i % 4 * 8 + i / 4 % 2 * 2; };
  pipelined<8 * Panels<kKeys, kColumns>::kCount, 4>(
      [&](int i) {
        return *reinterpret_cast<const Words<2>*>(source.moved(stored, rows(i), i / 8 * 64));
      },
      [&](int i, Words<2> narrow) {
        const unsigned low = narrow.at[0], high = narrow.at[1];
        *reinterpret_cast<Words<4>*>(target.moved(wide, rows(i), i / 8 * 128)) = {
            widen_pair<0, 1>(low, Wide{}), widen_pair<2, 3>(low, Wide{}),
            widen_pair<0, 1>(high, Wide{}), widen_pair<2, 3>(high, Wide{})};
      });
}

// Read transposed as 16-bit values, 16 keys give a lane two columns of the keys 2t, 2t + 1, 2t + 8
// and 2t + 9, which are the four whose weights it holds; so each 16 keys stay in that order. The
// upper lanes store their odd column first, which keeps the rows of a store in different banks.
template <int kColumns, class Transposed>
DEVICE void transpose_slab(Panels<kKeys, kColumns, 1>& stored, unsigned first,
                           Transposed& transposed, unsigned stage) {
  const unsigned lane = lane_index(), matrix = lane / 8;
  const unsigned former = lane < 16 ? 0x6420 : 0x7531, latter = former ^ 0x1111;
  const Place source(stored, first + lane, 0);
  const Place target(transposed, lane % 8 * 2 + (matrix + lane % 8 / 4) % 2,
                     stage * kKeys + first + matrix / 2 * 16);
  pipelined<kColumns / 16, (kColumns > 128 ? 4 : 3)>(
      [&](int i) { return gpu::load_matrices_transposed(source.moved(stored, 0, 16 * i)); },
      [&](int i, Words<4> pairs) {
        Words<4> columns;
        UNROLL for (int m = 0; m < 4; ++m) {
          columns.at[m] =
              sm90a::pick_bytes(pairs.at[m & 2], pairs.at[m | 1], m % 2 ? latter : former);
        }
        sm90a::store_matrices(target.moved(transposed, 16 * i, 0), columns);
      });
}

// Calls convert(from, to, first) for this warp's slabs, with the two stages and the slab's first
// key.
template <class StoredRing, class Ring, class Convert>
DEVICE void convert_block(StoredRing& stored, Ring& converted, unsigned turn, int rank,
                          Convert convert) {
  stored.await(turn);
  sm90a::Barrier& full = converted.claim(turn);
  NO_UNROLL for (int first = rank * kSlabKeys; first < kKeys;
                 first += kConverterWarps * kSlabKeys) {
    convert(stored.stage(turn), converted.stage(turn), first);
  }
  sm90a::fence_before_async();
  gpu::sync_warp();
  full.arrive_as_warp();
  stored.release(turn);
}

DEVICE void convert_keys(const Block& block, int rank) {
#if FP8_KEYS && !FP8_QUERY
  Shared& s = shared();
  auto widen = [&](int from, int to, int first) {
    widen_slab<Element>(s.stored_keys[from], s.keys[to], first);
  };
  convert_block(s.stored_key_ring, s.key_ring, block.turn, rank, widen);
#endif
}

DEVICE void convert_values(const Block& block, int rank) {
#if FP8_KEYS
  Shared& s = shared();
  const KeyRange kept = block.tile.head_keys;
  const bool is_padded = !kept.covers({block.key, block.key + kKeys});
  auto convert = [&](int from, int to, int first) {
    auto& stored = s.stored_values[from];
    if (is_padded)
      clear_padding(stored, {first, first + kSlabKeys}, block.key, block.tile.head_keys);
#if FP8_QUERY
    transpose_slab(stored, first, s.transposed_values, to);
#else
    widen_slab<ValueElement>(stored, s.values[to], first);
#endif
  };
  convert_block(s.stored_value_ring, s.value_ring, block.turn, rank, convert);
#endif
}

DEVICE void convert_blocks(int rank) {
  for_each_block([&](const Block& block) {
    convert_keys(block, rank);
    convert_values(block, rank);
  });
}
