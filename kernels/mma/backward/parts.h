// Values as the matrix units take them: one 16-bit part or, for fp32, a part and a remainder.
#pragma once

#include "mma/backward/matrix.h"

// Rounds kCount values. fp32 ones are first multiplied by the `factor` of their Scale.
template <int kCount>
DEVICE void round_to_parts(Words<kCount / 2> (&parts)[kParts], const float* values, float factor) {
  UNROLL for (int i = 0; i < kCount / 2; ++i) {
    if constexpr (kParts == 1) {
      parts[kHigh].at[i] = gpu::pack(values[2 * i], values[2 * i + 1], Half{});
    } else {
      const float first = values[2 * i] * factor, second = values[2 * i + 1] * factor;
      const unsigned high = parts[kHigh].at[i] = gpu::pack(first, second, Half{});
      parts[kParts - 1].at[i] =
          gpu::pack(first - unpack<Half>(&high, 0), second - unpack<Half>(&high, 1), Half{});
    }
  }
}

// The power of two that puts a matrix's largest fp32 value in [2^14, 2^15), and its inverse.
struct Scale {
  DEVICE static Scale of(int largest_bits) {
    const int exponent = lesser(greater(largest_bits >> 23, 15), 254);
    return {gpu::from_bits((268 - exponent) << 23), gpu::from_bits((exponent - 14) << 23)};
  }

  float factor = 1, unit = 1;
};

// Matrices are scaled in pairs: K and V, Q and dO, P and dS.
struct ScalePair {
  Scale first, second;
};

// The first bytes of shared memory, where warps compare their largest magnitudes.
enum class Scratch { kInputs, kScores };
constexpr int kScratchBytes = kParts == 2 ? 256 : 0;

// Takes each thread's largest magnitudes. It contains a barrier, and the block must pass another
// before it uses the same scratch again.
DEVICE ScalePair agree_on_scales(float first, float second, Scratch scratch) {
  auto* maxima = reinterpret_cast<Vector<int, 2>*>(gpu::shared_memory()) + int(scratch) * 16;
  int left = gpu::warp_max(int(gpu::to_bits(first)));
  int right = gpu::warp_max(int(gpu::to_bits(second)));
  if (lane_index() == 0) maxima[warp_index()] = {left, right};
  gpu::sync_block();
  UNROLL for (int warp = 0; warp < kWarps; ++warp) {
    left = greater(left, maxima[warp].at[0]);
    right = greater(right, maxima[warp].at[1]);
  }
  return {Scale::of(left), Scale::of(right)};
}
