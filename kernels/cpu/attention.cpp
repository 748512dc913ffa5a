// Flash attention on a CPU's vector units: AVX-512, AVX2, NEON or SSE2, as the compiler is told.
//
// Compile or #include it as C++17 with -O2 -fopenmp -ffp-contract=fast, never -ffast-math. It needs
// no workspace, and under 64 KiB of each thread's stack. Beside DTYPE, MASK, HEAD_DIM, V_HEAD_DIM
// and SOFTCAP it takes these macros:
//
//   TILE_Q     query rows in a task; they share one converted copy of each block of K and V
//   NBATCH_FA  keys per softmax step
//   TILES      head-dimension elements (in the first product, keys) of the register tile
//   Q_VECTORS  vectors of query rows of the register tile
//   DOT_BF16   1 multiplies pairs of bf16 with AVX512-BF16, and 0 widens them to fp32 first
#include "decode.h"
#include "tile.h"

// Uses at most `threads` of OpenMP's threads.
extern "C" void attention_cpu(const AttentionArgs* args, int threads) {
  using namespace cpu_attention;
  threads = cpu_attention::max(threads, 1);
  const long long rows = Head::row_count(*args);
  if (WITH_DROPOUT) {  // decoding has no use for it
    attend_in_tiles(*args, threads);
  } else if (rows == 1) {
    attend_in_strips<1>(*args, threads);
  } else if (args->q_len == 1 || rows <= kLanes / 2) {
    attend_in_strips<4>(*args, threads);
  } else {
    attend_in_tiles(*args, threads);
  }
}
