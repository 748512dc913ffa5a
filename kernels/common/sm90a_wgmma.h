// Hopper's warpgroup matrix instruction, m64nNk16 (k32 in FP8) with fp32 accumulators.
//
// Accumulator i of lane l in warp w lies in
//   row     16w + l/4 + 8(i/2 % 2)
//   column  8(i/4) + 2(l % 4) + i % 2
#pragma once

#include "common/args.h"
#include "common/gpu.h"

namespace sm90a {

// An operand in shared memory: rows of 128 swizzled bytes. A wider tile is several such panels.
struct Descriptor {
  DEVICE Descriptor(const void* shared, unsigned panel_bytes)
      : low(gpu::shared_address(shared) % (1 << 18) / 16 | panel_bytes / 16 << 16) {}

  DEVICE Descriptor operator+(unsigned bytes) const {
    Descriptor moved = *this;
    moved.low += bytes / 16;
    return moved;
  }

  unsigned low;  // the high word is always WGMMA_HIGH_WORD
};

// Orders earlier register writes before the products that follow.
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving uses of these registers across this point.
template <int kCount>
DEVICE void pin(float (&registers)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// Tells the compiler that their values are not needed, as before a product that overwrites them.
template <int kCount>
DEVICE void forget(float (&registers)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) asm volatile("" : "=f"(registers[i]));
}

// Waits for the group that writes `accumulators`. The kLater groups committed after it may run on.
template <int kLater, int kCount>
DEVICE void wgmma_wait(float (&accumulators)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  pin(accumulators);
}

}  // namespace sm90a

// The instruction names every accumulator. The six other operands are declared first, as outputs
// too, so that their numbers do not depend on N and the accumulators' start at %6.
#define WGMMA_OPERANDS_8(first, next) first(6, 7, 8, 9)
#define WGMMA_OPERANDS_16(first, next) WGMMA_OPERANDS_8(first, next) next(10, 11, 12, 13)
#define WGMMA_OPERANDS_24(first, next) WGMMA_OPERANDS_16(first, next) next(14, 15, 16, 17)
#define WGMMA_OPERANDS_32(first, next) WGMMA_OPERANDS_24(first, next) next(18, 19, 20, 21)
#define WGMMA_OPERANDS_40(first, next) WGMMA_OPERANDS_32(first, next) next(22, 23, 24, 25)
#define WGMMA_OPERANDS_48(first, next) WGMMA_OPERANDS_40(first, next) next(26, 27, 28, 29)
#define WGMMA_OPERANDS_56(first, next) WGMMA_OPERANDS_48(first, next) next(30, 31, 32, 33)
#define WGMMA_OPERANDS_64(first, next) WGMMA_OPERANDS_56(first, next) next(34, 35, 36, 37)
#define WGMMA_OPERANDS_72(first, next) WGMMA_OPERANDS_64(first, next) next(38, 39, 40, 41)
#define WGMMA_OPERANDS_80(first, next) WGMMA_OPERANDS_72(first, next) next(42, 43, 44, 45)
#define WGMMA_OPERANDS_88(first, next) WGMMA_OPERANDS_80(first, next) next(46, 47, 48, 49)
#define WGMMA_OPERANDS_96(first, next) WGMMA_OPERANDS_88(first, next) next(50, 51, 52, 53)
#define WGMMA_OPERANDS_104(first, next) WGMMA_OPERANDS_96(first, next) next(54, 55, 56, 57)
#define WGMMA_OPERANDS_112(first, next) WGMMA_OPERANDS_104(first, next) next(58, 59, 60, 61)
#define WGMMA_OPERANDS_120(first, next) WGMMA_OPERANDS_112(first, next) next(62, 63, 64, 65)
#define WGMMA_OPERANDS_128(first, next) WGMMA_OPERANDS_120(first, next) next(66, 67, 68, 69)
#define WGMMA_OPERANDS_136(first, next) WGMMA_OPERANDS_128(first, next) next(70, 71, 72, 73)
#define WGMMA_OPERANDS_144(first, next) WGMMA_OPERANDS_136(first, next) next(74, 75, 76, 77)
#define WGMMA_OPERANDS_152(first, next) WGMMA_OPERANDS_144(first, next) next(78, 79, 80, 81)
#define WGMMA_OPERANDS_160(first, next) WGMMA_OPERANDS_152(first, next) next(82, 83, 84, 85)
#define WGMMA_OPERANDS_168(first, next) WGMMA_OPERANDS_160(first, next) next(86, 87, 88, 89)
#define WGMMA_OPERANDS_176(first, next) WGMMA_OPERANDS_168(first, next) next(90, 91, 92, 93)
#define WGMMA_OPERANDS_184(first, next) WGMMA_OPERANDS_176(first, next) next(94, 95, 96, 97)
#define WGMMA_OPERANDS_192(first, next) WGMMA_OPERANDS_184(first, next) next(98, 99, 100, 101)
#define WGMMA_OPERANDS_200(first, next) WGMMA_OPERANDS_192(first, next) next(102, 103, 104, 105)
#define WGMMA_OPERANDS_208(first, next) WGMMA_OPERANDS_200(first, next) next(106, 107, 108, 109)
#define WGMMA_OPERANDS_216(first, next) WGMMA_OPERANDS_208(first, next) next(110, 111, 112, 113)
#define WGMMA_OPERANDS_224(first, next) WGMMA_OPERANDS_216(first, next) next(114, 115, 116, 117)
#define WGMMA_OPERANDS_232(first, next) WGMMA_OPERANDS_224(first, next) next(118, 119, 120, 121)
#define WGMMA_OPERANDS_240(first, next) WGMMA_OPERANDS_232(first, next) next(122, 123, 124, 125)
#define WGMMA_OPERANDS_248(first, next) WGMMA_OPERANDS_240(first, next) next(126, 127, 128, 129)
#define WGMMA_OPERANDS_256(first, next) WGMMA_OPERANDS_248(first, next) next(130, 131, 132, 133)

#define WGMMA_FIRST_NAMES(a, b, c, d) "%" #a ", %" #b ", %" #c ", %" #d
#define WGMMA_NEXT_NAMES(a, b, c, d) ", " WGMMA_FIRST_NAMES(a, b, c, d)
#define WGMMA_BIND(a, b, c, d) \
  , "+f"(sum[a - 6]), "+f"(sum[b - 6]), "+f"(sum[c - 6]), "+f"(sum[d - 6])

#if DTYPE == DTYPE_BF16
#define WGMMA_TYPES "k16.f32.bf16.bf16"
#else
#define WGMMA_TYPES "k16.f32.f16.f16"
#endif

#define WGMMA_HIGH_WORD "0x40000040"  // a 128-byte swizzle, and 1024 bytes for every eight rows

// clang-format off
#define WGMMA_ISSUE(N, TYPES, A, TRANSPOSES)                                                   \
  asm volatile("{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, %5, 0;"                     \
               "mov.b64 a, {%0, " WGMMA_HIGH_WORD "}; mov.b64 b, {%4, " WGMMA_HIGH_WORD "};"   \
               "wgmma.mma_async.sync.aligned.m64n" #N TYPES                                    \
               " {" WGMMA_OPERANDS_##N(WGMMA_FIRST_NAMES, WGMMA_NEXT_NAMES) "}, "              \
               A ", b, add, 1, 1" TRANSPOSES "; }"                                             \
               : "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+r"(b.low), "+r"(add)                \
                 WGMMA_OPERANDS_##N(WGMMA_BIND, WGMMA_BIND))
// clang-format on

#define DEFINE_WGMMA_PAIR(NAME, N, TYPES, WITH_REGISTERS, WITH_DESCRIPTOR)                   \
  DEVICE void NAME(float (&sum)[N / 2], Words<4> a, sm90a::Descriptor b, int add) {          \
    unsigned a0 = a.at[0], a1 = a.at[1], a2 = a.at[2], a3 = a.at[3];                         \
    WGMMA_ISSUE(N, TYPES, "{%0, %1, %2, %3}", WITH_REGISTERS);                               \
  }                                                                                          \
  DEVICE void NAME(float (&sum)[N / 2], sm90a::Descriptor a, sm90a::Descriptor b, int add) { \
    unsigned a0 = a.low, a1 = 0, a2 = 0, a3 = 0;                                             \
    WGMMA_ISSUE(N, TYPES, "a", WITH_DESCRIPTOR);                                             \
  }

// Defines NAME(sum, a, b, add): sum = a b + (add ? sum : 0), for N columns. `a` is four registers
// or a descriptor. With TRANSPOSED 0, b's rows in memory are the product's columns, as with K.
#define DEFINE_WGMMA(NAME, N, TRANSPOSED) \
  DEFINE_WGMMA_PAIR(NAME, N, WGMMA_TYPES, ", " #TRANSPOSED, ", 0, " #TRANSPOSED)

// The same in fp16, whatever DTYPE is.
#define DEFINE_FP16_WGMMA(NAME, N, TRANSPOSED) \
  DEFINE_WGMMA_PAIR(NAME, N, "k16.f32.f16.f16", ", " #TRANSPOSED, ", 0, " #TRANSPOSED)

// The same in e4m3, which cannot be transposed.
#define DEFINE_FP8_WGMMA(NAME, N) DEFINE_WGMMA_PAIR(NAME, N, "k32.f32.e4m3.e4m3", "", "")

// The same with both operands in shared memory, where a's rows are the product's inner dimension.
#define DEFINE_WGMMA_OF_TRANSPOSE(NAME, N)                                                   \
  DEVICE void NAME(float (&sum)[N / 2], sm90a::Descriptor a, sm90a::Descriptor b, int add) { \
    unsigned a0 = a.low, a1 = 0, a2 = 0, a3 = 0;                                             \
    WGMMA_ISSUE(N, WGMMA_TYPES, "a", ", 1, 0");                                              \
  }
