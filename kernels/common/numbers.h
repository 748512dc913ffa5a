// The element type that the macro DTYPE names, conversions, and small arithmetic.
#pragma once

#include "common/args.h"
#include "common/gpu.h"
#include "common/portable.h"

#if DTYPE == DTYPE_FP16
using Element = Fp16;
#elif DTYPE == DTYPE_BF16
using Element = Bf16;
#else
using Element = float;
#endif

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

DEVICE float minus_infinity() { return gpu::from_bits(0xff800000u); }

CONSTEXPR int ceil_div(int size, int step) { return unsigned(size + step - 1) / step; }
CONSTEXPR int round_up(int size, int step) { return ceil_div(size, step) * step; }

DEVICE int lane_index() { return unsigned(gpu::thread_index()) % kWarpSize; }
DEVICE int warp_index() { return gpu::uniform(unsigned(gpu::thread_index()) / kWarpSize); }

DEVICE float to_float(float value) { return value; }
DEVICE float to_float(Fp16 value) { return gpu::to_float(value); }
DEVICE float to_float(Bf16 value) { return gpu::to_float(value); }

// Reads value number `index` from words into which values of type T are packed.
template <class T>
DEVICE float unpack(const unsigned* words, int index) {
  if constexpr (sizeof(T) == 4) {
    return gpu::from_bits(words[index]);
  } else {
    return to_float(T{static_cast<unsigned short>(words[index / 2] >> index % 2 * 16)});
  }
}

// Reads kCount adjacent values in one access, so `source` is aligned to their size (or to 16).
template <int kCount, class T>
DEVICE void load_floats(float* values, const T* source) {
  const auto words = *reinterpret_cast<const Words<kCount * sizeof(T) / 4>*>(source);
  UNROLL for (int i = 0; i < kCount; ++i) values[i] = unpack<T>(words.at, i);
}

// Rounds kCount values to T and packs them into words.
template <int kCount, class T>
DEVICE Words<kCount * sizeof(T) / 4> pack_floats(const float* values) {
  Words<kCount * sizeof(T) / 4> words;
  UNROLL for (int i = 0; i < kCount * int(sizeof(T)) / 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      words.at[i] = gpu::to_bits(values[i]);
    } else {
      words.at[i] = gpu::pack(values[2 * i], values[2 * i + 1], T{});
    }
  }
  return words;
}

// Rounds kCount values to T and writes them in one access.
template <int kCount, class T>
DEVICE void store_floats(T* target, const float* values) {
  *reinterpret_cast<Words<kCount * sizeof(T) / 4>*>(target) = pack_floats<kCount, T>(values);
}
