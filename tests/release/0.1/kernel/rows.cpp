// A user's kernel that reads every field of AttentionArgs and every documented macro.
#include <cmath>

#include "common/args.h"

static_assert(DTYPE == DTYPE_FP32 && MASK != MASK_BIAS_FP32);

static const float* row_of(const void* tensor, const RowStrides& strides, int batch, int head,
                           int row) {
  return static_cast<const float*>(tensor) + batch * strides.batch + head * strides.head +
         row * strides.row;
}

static REAL score_of(const AttentionArgs& args, int batch, int head, int row, int key) {
  if (key - row < args.band_first || key - row > args.band_last) return -INFINITY;
  const MaskStrides& strides = args.mask_strides;
  const long long cell =
      batch * strides.batch + head * strides.head + row * strides.row + key * strides.key;
  if (MASK == MASK_BOOL && !static_cast<const char*>(args.mask)[cell]) return -INFINITY;

  const int kv_head = head / (args.heads / args.kv_heads);
  const float* q = row_of(args.query, args.query_strides, batch, head, row);
  const float* k = row_of(args.key, args.key_strides, batch, kv_head, key);
  double product = 0;
  for (int i = 0; i < HEAD_DIM; ++i) product += double(q[i]) * k[i];
  REAL score = product * args.scale;
  if (SOFTCAP) score = args.softcap * std::tanh(score / args.softcap);
  return MASK == MASK_BIAS ? score + static_cast<const float*>(args.mask)[cell] : score;
}

// Returns the row's log-sum-exp.
static float attend_row(const AttentionArgs& args, int batch, int head, int row) {
  const int kv_head = head / (args.heads / args.kv_heads);
  REAL* scores = static_cast<REAL*>(args.workspace);
  double maximum = -INFINITY, total = 0, sums[V_HEAD_DIM] = {};
  for (int first = 0; first < args.kv_len; first += NBATCH_FA) {
    const int count = args.kv_len - first < NBATCH_FA ? args.kv_len - first : NBATCH_FA;
    const double previous = maximum;
    for (int j = 0; j < count; ++j) {
      scores[j] = score_of(args, batch, head, row, first + j);
      if (scores[j] > maximum) maximum = scores[j];
    }
    if (maximum == -INFINITY) continue;
    const double shrink = std::exp(previous - maximum);
    total *= shrink;
    for (double& sum : sums) sum *= shrink;
    for (int j = 0; j < count; ++j) {
      if (SKIP_HIDDEN && scores[j] == -INFINITY) continue;
      const float* value = row_of(args.value, args.value_strides, batch, kv_head, first + j);
      const double weight = std::exp(scores[j] - maximum);
      total += weight;
      for (int i = 0; i < V_HEAD_DIM; ++i) sums[i] += weight * value[i];
    }
  }
  float* output = const_cast<float*>(row_of(args.output, args.output_strides, batch, head, row));
  for (int i = 0; i < V_HEAD_DIM; ++i) output[i] = total == 0 ? 0 : sums[i] / total;
  return maximum + std::log(total);
}

extern "C" void attend(const AttentionArgs* args, int) {
  for (int first = 0; first < args->q_len; first += TILE_Q) {
    for (int index = 0; index < args->batch * args->heads; ++index) {
      for (int row = first; row < first + TILE_Q && row < args->q_len; ++row) {
        const float lse = attend_row(*args, index / args->heads, index % args->heads, row);
        if (args->lse) args->lse[1LL * index * args->q_len + row] = lse;
      }
    }
  }
}
