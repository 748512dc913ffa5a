// A kernel with a signature of its own, for contiguous fp16 tensors. A warp takes one query row,
// and each of its lanes every 32nd element.
#include <cuda_fp16.h>

constexpr int kLanes = 32, kEach = DIM / kLanes;

__global__ void attend(const __half* query, const __half* key, const __half* value, __half* output,
                       long long rows, int q_len, int kv_len, float scale) {
  const long long row = 1LL * blockIdx.x * WARPS + threadIdx.y;
  if (row >= rows) return;
  const long long own = row * DIM + threadIdx.x, first = row / q_len * kv_len * DIM + threadIdx.x;
  float q[kEach], sums[kEach] = {}, maximum = -INFINITY, total = 0;
  for (int i = 0; i < kEach; ++i) q[i] = __half2float(query[own + i * kLanes]);

  for (long long at = first; at < first + 1LL * kv_len * DIM; at += DIM) {
    float score = 0;
    for (int i = 0; i < kEach; ++i) score += q[i] * __half2float(key[at + i * kLanes]);
    for (int step = kLanes / 2; step; step /= 2) score += __shfl_xor_sync(~0u, score, step);
    score *= scale;
    const float highest = fmaxf(maximum, score);
    const float shrink = __expf(maximum - highest), weight = __expf(score - highest);
    total = total * shrink + weight;
    for (int i = 0; i < kEach; ++i)
      sums[i] = sums[i] * shrink + weight * __half2float(value[at + i * kLanes]);
    maximum = highest;
  }
  for (int i = 0; i < kEach; ++i) output[own + i * kLanes] = __float2half(sums[i] / total);
}

extern "C" int launch(const __half* query, const __half* key, const __half* value, __half* output,
                      long long rows, int q_len, int kv_len, float scale, cudaStream_t stream) {
  attend<<<(rows + WARPS - 1) / WARPS, dim3(kLanes, WARPS), 0, stream>>>(
      query, key, value, output, rows, q_len, kv_len, scale);
  return cudaGetLastError();
}
