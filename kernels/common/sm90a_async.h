// Hopper's barriers, tensor copies (TMA) and warp specialisation.
#pragma once

#include "common/gpu.h"

namespace sm90a {

// compute-sanitizer's racecheck does not see that a lane which arrives after sync_warp speaks for
// its whole warp, or that a barrier orders load_bytes before a thread's reads. scripts/sanitize.py
// therefore sets this macro, with which every lane arrives, and what threads will read is copied by
// a thread.
#ifndef FOR_RACECHECK
#define FOR_RACECHECK 0
#endif

// Completes a phase when its count of arrivals, and the bytes that they announced, have come.
class Barrier {
 public:
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(arrivals * kShares));
  }

  DEVICE void arrive(int shares = kShares) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(shares)
                 : "memory");
  }

  // A whole warp calls this, and counts as one arrival.
  DEVICE void arrive_as_warp() {
    if (FOR_RACECHECK || threadIdx.x % kWarpSize == 0) arrive(1);
  }

  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
    if (FOR_RACECHECK) arrive(kShares - 1);
  }

  // Arrives at this barrier's twin in a block of the cluster.
  DEVICE void arrive_in_block(int rank) {
    unsigned twin;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(address()), "r"(rank));
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(twin), "n"(kShares)
                 : "memory");
  }

  DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra.uni again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  DEVICE unsigned address() const { return gpu::shared_address(&state_); }

 private:
  static constexpr int kShares = FOR_RACECHECK ? kWarpSize : 1;  // of one arrival

  unsigned long long state_;
};

// Makes initialised barriers visible to the copy engine and to every thread of the cluster.
template <int kClusterBlocks>
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (kClusterBlocks > 1) {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  } else {
    __syncthreads();
  }
}

// The coordinates of a box's first element.
struct Corner {
  int column, row, head, batch;
};

// A tensor's shape and a box's size, encoded by the host. Reads out of range give zero, and writes
// out of range are dropped.
class alignas(64) TensorMap {
 public:
  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // With several blocks, the box lands at the same address in each and tells each one's barrier.
  template <int kBlocks>
  DEVICE void load(void* shared, Corner from, const Barrier& landed) const {
    const unsigned to = gpu::shared_address(shared);
#define TMA_LOAD "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
    if constexpr (kBlocks == 1) {
      asm volatile(TMA_LOAD " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to), "l"(this),
                   "r"(from.column), "r"(from.row), "r"(from.head), "r"(from.batch),
                   "r"(landed.address())
                   : "memory");
    } else {
      constexpr unsigned short kEveryBlock = (1 << kBlocks) - 1;
      asm volatile(TMA_LOAD ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
                   "l"(this), "r"(from.column), "r"(from.row), "r"(from.head), "r"(from.batch),
                   "r"(landed.address()), "h"(kEveryBlock)
                   : "memory");
    }
#undef TMA_LOAD
  }

  DEVICE void fetch_into_l2(Corner from) const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(this),
                 "r"(from.column), "r"(from.row), "r"(from.head), "r"(from.batch));
  }

  // A whole warp calls this, and one elected lane issues the copy.
  DEVICE void store(Corner to, const void* shared) const {
    asm volatile(
        "{ .reg .pred chosen; elect.sync _|chosen, ~0;"
        "@chosen cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], "
        "[%5];"
        "cp.async.bulk.commit_group; }" ::"l"(this),
        "r"(to.column), "r"(to.row), "r"(to.head), "r"(to.batch), "r"(gpu::shared_address(shared))
        : "memory");
  }

 private:
  char encoded_[128];
};

// Copies adjacent bytes, a multiple of 16.
DEVICE void load_bytes(void* shared, const void* global, int bytes, const Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(gpu::shared_address(shared)),
      "l"(global), "r"(bytes), "r"(landed.address())
      : "memory");
}

// As gpu::copy_async, but reads only the chunk's first `bytes`, and writes zeros for the rest.
DEVICE void copy_bytes_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(gpu::shared_address(shared)),
               "l"(global), "r"(bytes)
               : "memory");
}

// Adds floats to those in global memory, each atomically. It counts as a store for the waits below.
DEVICE void add_floats(float* global, const void* shared, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(global),
      "r"(gpu::shared_address(shared)), "r"(bytes)
      : "memory");
}

// The same for four floats in registers.
DEVICE void add_four_floats(float* global, const float* values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(global), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3]));
}

// A number in global memory, with which blocks deal out work or wait for each other.
struct Counter {
  DEVICE int take_next() { return atomicAdd(&value, 1); }

  // What was written before the counter got this far may be read afterwards, also by TMA.
  DEVICE void await(int least, int pause_ns = 0) const {
    while (peek() < least) {
      if (pause_ns) __nanosleep(pause_ns);
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  DEVICE int peek() const {
    int now;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(now) : "l"(&value) : "memory");
    return now;
  }

  // Adds 1, once this thread's stores have reached global memory, those through TMA too.
  DEVICE void advance() {
    asm volatile(
        "cp.async.bulk.wait_group 0; fence.proxy.async.global;"
        "red.release.gpu.global.add.s32 [%0], 1;" ::"l"(&value)
        : "memory");
  }

  int value;
};

// Lets L2 drop 128 aligned bytes that nobody will read again, and not write them back.
DEVICE void discard_line(const void* global) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(global) : "memory");
}

// Waits until this thread's tensor stores have read their shared memory.
DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Orders this thread's ordinary accesses to shared memory before those of TMA and wgmma.
DEVICE void fence_before_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The reverse of gpu::load_matrices.
DEVICE void store_matrices(void* shared_row, Words<4> m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   gpu::shared_address(shared_row)),
               "r"(m.at[0]), "r"(m.at[1]), "r"(m.at[2]), "r"(m.at[3])
               : "memory");
}

// The reverse of gpu::load_matrices_transposed.
DEVICE void store_matrices_transposed(void* shared_row, Words<4> m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   gpu::shared_address(shared_row)),
               "r"(m.at[0]), "r"(m.at[1]), "r"(m.at[2]), "r"(m.at[3])
               : "memory");
}

// Transposes an 8x8 matrix of 16-bit values, of which each lane holds a word.
DEVICE unsigned transpose_matrix(unsigned word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// A numbered barrier of `threads` threads, some of which wait and some of which only signal.
DEVICE void wait_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void signal_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// One instruction, where the floating-point maximum of three takes two.
DEVICE int max_of_three(int a, int b, int c) { return __vimax3_s32(a, b, c); }

// Byte i of the result is the byte of (low, high) that hexadecimal digit i of `which` names.
DEVICE unsigned pick_bytes(unsigned low, unsigned high, unsigned which) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(which));
  return low;
}

// Rounds to nearest, and saturates. The first value is the lowest byte.
DEVICE unsigned pack_e4m3(float a, float b, float c, float d) {
  unsigned word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// A bit for each lane. The whole warp calls this and the next function.
DEVICE unsigned ballot(bool vote) { return __ballot_sync(~0u, vote); }

// The sum over this lane and those below it.
DEVICE unsigned long long running_sum(unsigned long long value) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const unsigned long long below = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value += below;
  }
  return value;
}

DEVICE int highest_bit(unsigned bits) { return 31 - __clz(bits); }
DEVICE int count_bits(unsigned bits) { return __popc(bits); }

// Adds atomically, and returns the value from before.
DEVICE int add(int& total, int value) { return atomicAdd(&total, value); }

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace sm90a
