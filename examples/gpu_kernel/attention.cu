// Flash attention at its plainest, for CUDA and HIP. Each thread owns one query row, and the block
// brings K and V through shared memory NBATCH_FA keys at a time.
#include "common/args.h"

#ifdef __CUDA_ARCH__
using Half = unsigned short;
__device__ float widen(Half half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}
__device__ Half narrow(float value) {
  Half half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}
#else
using Half = _Float16;
__device__ float widen(Half half) { return half; }
__device__ Half narrow(float value) { return value; }
#endif

template <class Strides>
__device__ long long offset(const Strides& strides, int head, int row) {
  return blockIdx.z * strides.batch + head * strides.head + row * strides.row;
}

__device__ float bias(const AttentionArgs& args, int head, int row, int key) {
  const long long at = offset(args.mask_strides, head, row) + key * args.mask_strides.key;
  if (MASK == MASK_BIAS) return widen(static_cast<const Half*>(args.mask)[at]);
  if (MASK == MASK_BIAS_FP32) return static_cast<const float*>(args.mask)[at];
  return 0;
}

// The whole block copies `count` rows, from row `first` on.
template <int kWidth>
__device__ void stage(float* tile, const void* tensor, const RowStrides& strides, int head,
                      int first, int count) {
  const Half* rows = static_cast<const Half*>(tensor) + offset(strides, head, first);
  for (int i = threadIdx.x; i < count * kWidth; i += NTHREADS) {
    tile[i] = widen(rows[i / kWidth * strides.row + i % kWidth]);
  }
}

extern "C" __global__ void __launch_bounds__(NTHREADS) attention(const AttentionArgs args) {
  extern __shared__ float keys[];
  float* values = keys + NBATCH_FA * HEAD_DIM;
  const int head = blockIdx.y, kv_head = head / (args.heads / args.kv_heads);
  const int first_row = blockIdx.x * NTHREADS;
  // Threads past the last row repeat it, since all must help to copy.
  const int row = min(first_row + int(threadIdx.x), args.q_len - 1);

  float query[HEAD_DIM], sums[V_HEAD_DIM] = {};
  const Half* source = static_cast<const Half*>(args.query) + offset(args.query_strides, head, row);
#pragma unroll
  for (int i = 0; i < HEAD_DIM; ++i) query[i] = widen(source[i]);
  const float minus_infinity = __uint_as_float(0xff800000u);
  float maximum = minus_infinity, total = 0;

  const int end = min(args.kv_len, first_row + NTHREADS + args.band_last);
  for (int first = max(0, first_row + args.band_first); first < end; first += NBATCH_FA) {
    const int count = min(NBATCH_FA, end - first);
    __syncthreads();
    stage<HEAD_DIM>(keys, args.key, args.key_strides, kv_head, first, count);
    stage<V_HEAD_DIM>(values, args.value, args.value_strides, kv_head, first, count);
    __syncthreads();

    for (int j = 0; j < count; ++j) {
      if (first + j - row < args.band_first || first + j - row > args.band_last) continue;
      float product = 0;
#pragma unroll
      for (int i = 0; i < HEAD_DIM; ++i) product += query[i] * keys[j * HEAD_DIM + i];
      const float score = product * args.scale + bias(args, head, row, first + j);
      if (score == minus_infinity) continue;
      // The sums are kept relative to the largest score so far.
      const float shrink = expf(fminf(maximum - score, 0));
      maximum = fmaxf(maximum, score);
      const float weight = expf(score - maximum);
      total = total * shrink + weight;
#pragma unroll
      for (int i = 0; i < V_HEAD_DIM; ++i) {
        sums[i] = sums[i] * shrink + weight * values[j * V_HEAD_DIM + i];
      }
    }
  }

  if (first_row + threadIdx.x >= args.q_len) return;
  Half* output = static_cast<Half*>(args.output) + offset(args.output_strides, head, row);
#pragma unroll
  for (int i = 0; i < V_HEAD_DIM; ++i) output[i] = narrow(total == 0 ? 0 : sums[i] / total);
  const long long heads_before = 1LL * blockIdx.z * args.heads + head;
  if (args.lse) args.lse[heads_before * args.q_len + row] = maximum + logf(total);
}
