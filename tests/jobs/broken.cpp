// Plain fp32 attention for the CPU or a GPU, with the one fault that the macro FAULT names.
#include "common/args.h"

#if defined(__CUDACC_RTC__) || defined(__HIPCC_RTC__)
#define ON_GPU
#define FUNCTION __device__
#else
#define FUNCTION
extern "C" double exp(double);
extern "C" double log(double);
extern "C" int usleep(unsigned);
#endif

enum Fault {
  none,
  is_slow,
  writes_nothing,
  skips_last_block,
  drops_bias,
  misplaces_diagonal,
  omits_rescale,
  reads_wrong_head,
  writes_one_nan,
  writes_past_output,
  changes_inputs,
  varies,
  accesses_illegal_memory,
  never_returns,
};
#define does_not_compile 100
#define kills_compiler 101

#if FAULT == does_not_compile
constexpr int kBroken = no_such_name;
#elif FAULT == kills_compiler && defined(__clang__)
#pragma clang __debug crash
#elif FAULT == kills_compiler && defined(__CUDACC_RTC__)
// The optimiser reads this function's argument without looking whether it has one.
extern "C" __global__ void fatal(int* out) { *out = ((int (*)())__nvvm_reflect)(); }
#elif FAULT == kills_compiler
// Half a million nested operators overflow the stack of GCC's parser.
#define TIMES_8(x) x x x x x x x x
constexpr int kDeep = TIMES_8(TIMES_8(TIMES_8(TIMES_8(TIMES_8(TIMES_8(!!)))))) 1;
#endif

constexpr int kBlock = 16;
FUNCTION volatile int launches;

FUNCTION long long offset(RowStrides strides, int batch, int head, int row) {
  return batch * strides.batch + head * strides.head + row * strides.row;
}

FUNCTION void misbehave(const AttentionArgs& args) {
  float* output = (float*)args.output;
  if (FAULT == writes_one_nan) output[1] = output[1] * 0 / 0;
  if (FAULT == writes_past_output) output[args.batch * args.heads * args.q_len * V_HEAD_DIM] = 0;
  if (FAULT == changes_inputs) *(float*)args.query += 1;
  if (FAULT == varies) *(int*)output ^= (launches = launches + 1) & 1;  // the last bit alone
  if (FAULT == accesses_illegal_memory) *(volatile float*)args.workspace = 1;
  while (FAULT == never_returns) launches = 0;
}

FUNCTION void attend(const AttentionArgs& args, int index) {
  const int row = index % args.q_len, head = index / args.q_len % args.heads;
  const int batch = index / args.q_len / args.heads;
  const int kv_head =
      FAULT == reads_wrong_head ? head % args.kv_heads : head / (args.heads / args.kv_heads);
  const int keys = FAULT == skips_last_block ? args.kv_len / kBlock * kBlock : args.kv_len;
  const int band_last = args.band_last + (FAULT == misplaces_diagonal);
  const float* query = (const float*)args.query + offset(args.query_strides, batch, head, row);
  const MaskStrides steps = args.mask_strides;
  const float* bias =
      (const float*)args.mask + batch * steps.batch + head * steps.head + row * steps.row;

  double most = -1e300, total = 0, sums[V_HEAD_DIM] = {};
  for (int j = 0; j < keys; ++j) {
    if (j - row < args.band_first || j - row > band_last) continue;
    const float* key = (const float*)args.key + offset(args.key_strides, batch, kv_head, j);
    const float* value = (const float*)args.value + offset(args.value_strides, batch, kv_head, j);
    double score = FAULT == drops_bias ? 0 : bias[j * steps.key];
    if (score < -1e300) continue;
    for (int d = 0; d < HEAD_DIM; ++d) score += (double)query[d] * key[d] * args.scale;
    const double rescale = score > most && FAULT != omits_rescale ? exp(most - score) : 1;
    if (score > most) most = score;
    const double weight = exp(score - most);
    total = total * rescale + weight;
    for (int d = 0; d < V_HEAD_DIM; ++d) sums[d] = sums[d] * rescale + weight * value[d];
  }

  if (FAULT == writes_nothing) return;
  float* output = (float*)args.output + offset(args.output_strides, batch, head, row);
  for (int d = 0; d < V_HEAD_DIM; ++d) output[d] = total > 0 ? sums[d] / total : 0;
  if (args.lse) args.lse[index] = most + log(total);
  if (index == 0) misbehave(args);
}

#ifdef ON_GPU
extern "C" __global__ void attention(AttentionArgs args) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < args.batch * args.heads * args.q_len) attend(args, index);
}
#else
extern "C" void attention(const AttentionArgs* args, int) {
  for (int index = 0; index < args->batch * args->heads * args->q_len; ++index) {
    attend(*args, index);
  }
  if (FAULT == is_slow) usleep(200000);
}
#endif
