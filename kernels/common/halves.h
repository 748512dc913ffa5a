// The matrix units multiply Halves. An fp32 value is two of them: a high part and a remainder.
#pragma once

#include "common/numbers.h"

#if DTYPE == DTYPE_FP32
using Half = Fp16;
constexpr int kParts = 2;
#else
using Half = Element;
constexpr int kParts = 1;
#endif
constexpr int kHigh = 0, kLow = 1;

// What `high`, a pair of Halves, lacks of these two values.
DEVICE unsigned low_pair(float first, float second, unsigned high) {
  return gpu::pack(first - unpack<Half>(&high, 0), second - unpack<Half>(&high, 1), Half{});
}

// The power of two that puts a tile's largest fp32 value in [2^14, 2^15), where fp16 has room
// below it for 22 bits of every value that matters.
struct Scaling {
  DEVICE explicit Scaling(float largest) {
    const int exponent = lesser(greater(int(gpu::to_bits(largest) >> 23), 15), 254);
    factor = gpu::from_bits((254 + 14 - exponent) << 23);
    inverse = gpu::from_bits((exponent - 14) << 23);
  }

  float factor, inverse;
};
