// Flash attention at its plainest, for a CPU: one query row at a time, NBATCH_FA keys a step.
// A thread takes TILE_Q neighbouring rows, which find the same K and V in its cache.
#include <algorithm>
#include <cmath>

#include "common/args.h"

template <class Strides>
static const float* row_of(const void* tensor, const Strides& strides, int batch, int head,
                           int row) {
  return static_cast<const float*>(tensor) + batch * strides.batch + head * strides.head +
         row * strides.row;
}

// Returns the row's log-sum-exp.
static float attend(const AttentionArgs& args, int batch, int head, int row, float* output) {
  const int kv_head = head / (args.heads / args.kv_heads);
  const float* query = row_of(args.query, args.query_strides, batch, head, row);
  float maximum = -INFINITY, total = 0, sums[V_HEAD_DIM] = {}, scores[NBATCH_FA];

  const int end = std::min(args.kv_len, row + args.band_last + 1);
  for (int first = std::max(0, row + args.band_first); first < end; first += NBATCH_FA) {
    const int count = std::min(NBATCH_FA, end - first);
    const float previous = maximum;
    for (int j = 0; j < count; ++j) {
      const float* key = row_of(args.key, args.key_strides, batch, kv_head, first + j);
      float product = 0;
#pragma omp simd reduction(+ : product)
      for (int i = 0; i < HEAD_DIM; ++i) product += query[i] * key[i];
      scores[j] = product * args.scale;
      if (MASK == MASK_BIAS) {
        const float* bias = row_of(args.mask, args.mask_strides, batch, head, row);
        scores[j] += bias[(first + j) * args.mask_strides.key];
      }
      maximum = std::max(maximum, scores[j]);
    }
    if (maximum == -INFINITY) continue;  // the bias has hidden every key so far

    // The sums are kept relative to the largest score so far.
    const float shrink = std::exp(previous - maximum);
    total *= shrink;
    for (float& sum : sums) sum *= shrink;
    for (int j = 0; j < count; ++j) {
      const float* value = row_of(args.value, args.value_strides, batch, kv_head, first + j);
      const float weight = std::exp(scores[j] - maximum);
      total += weight;
#pragma omp simd
      for (int i = 0; i < V_HEAD_DIM; ++i) sums[i] += weight * value[i];
    }
  }
  for (int i = 0; i < V_HEAD_DIM; ++i) output[i] = total == 0 ? 0 : sums[i] / total;
  return maximum + std::log(total);
}

extern "C" void attention(const AttentionArgs* args, int threads) {
  const long long rows = 1LL * args->batch * args->heads * args->q_len;
#pragma omp parallel for num_threads(threads) schedule(dynamic, TILE_Q)
  for (long long index = 0; index < rows; ++index) {
    const int row = index % args->q_len, head = index / args->q_len % args->heads;
    const int batch = index / args->q_len / args->heads;
    const float* output = row_of(args->output, args->output_strides, batch, head, row);
    const float lse = attend(*args, batch, head, row, const_cast<float*>(output));
    if (args->lse) args->lse[index] = lse;
  }
}
