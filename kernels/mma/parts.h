// Values as the matrix units take them: one 16-bit part or, for fp32, a part and a remainder.
#pragma once

#include "mma/matrix.h"

// A 16x16 factor of a product.
struct Factor {
  Operand part[kParts];
};

template <int kCount>
struct Rounded {
  DEVICE explicit Rounded(const float* values) {
    UNROLL for (int i = 0; i < kCount / 2; ++i) {
      const float first = values[2 * i], second = values[2 * i + 1];
      const unsigned high = part[kHigh].at[i] = round_pair(first, second, Half{});
      if constexpr (kParts == 2) part[kLow].at[i] = low_pair(first, second, high);
    }
  }

  Words<kCount / 2> part[kParts];
};

DEVICE Factor as_factor(const float* accumulator) {
  const Rounded<kLaneValues> rounded(accumulator);
  Factor factor;
  UNROLL for (int p = 0; p < kParts; ++p) factor.part[p] = as_left(rounded.part[p]);
  return factor;
}

// Returns the largest of the threads' values, none of which may be negative. It contains a barrier,
// and the caller must pass another before it calls again.
constexpr int kMaximaBytes = kParts == 2 ? 128 : 0;
DEVICE float block_max(float value) {
  int* maxima = reinterpret_cast<int*>(tile_memory());
  int bits = gpu::warp_max(int(gpu::to_bits(value)));
  if (lane_index() == 0) maxima[warp_index()] = bits;
  gpu::sync_block();
  UNROLL for (int warp = 0; warp < kWarps; ++warp) bits = greater(bits, maxima[warp]);
  return gpu::from_bits(bits);
}
