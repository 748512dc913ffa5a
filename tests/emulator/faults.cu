// Small kernels that show what the emulator notices. Each writes one int a thread to the output.
#include "common/numbers.h"

DEVICE int& result(const AttentionArgs& args) {
  return static_cast<int*>(args.output)[gpu::thread_index()];
}
DEVICE int* shared_ints() { return reinterpret_cast<int*>(gpu::shared_memory()); }

KERNEL(128, 1) rotate(const AttentionArgs args, int with_barrier) {
  shared_ints()[gpu::thread_index()] = gpu::thread_index();
  if (with_barrier) gpu::sync_block();
  result(args) = shared_ints()[(gpu::thread_index() + 1) % 128];
}

KERNEL(128, 1) read_shared(const AttentionArgs args, int byte) {
  result(args) = reinterpret_cast<const Words<4>*>(gpu::shared_memory() + byte)->at[0];
}

KERNEL(128, 1) mirror_warp(const AttentionArgs args, int first_thread) {
  if (gpu::thread_index() >= first_thread)
    result(args) = gpu::shuffle_xor(gpu::thread_index(), kWarpSize - 1);
}

// Copies the query's first words in one group and zeros in the next.
KERNEL(128, 1) copy(const AttentionArgs args, int group) {
  int* slot = shared_ints() + 8 * gpu::thread_index();
  gpu::copy_async(slot, args.query, true);
  gpu::commit_copies();
  gpu::copy_async(slot + 4, nullptr, false);
  gpu::commit_copies();
  gpu::wait_for_copies<1>();
  result(args) = slot[4 * group];
}

KERNEL(128, 1) round_trip(const AttentionArgs args, int bf16) {
  const int index = gpu::block_x() * 128 + gpu::thread_index();
  const float value = static_cast<const float*>(args.query)[index];
  const unsigned word = bf16 ? gpu::pack(0, value, Bf16{}) : gpu::pack(0, value, Fp16{});
  static_cast<float*>(args.output)[index] = bf16 ? unpack<Bf16>(&word, 1) : unpack<Fp16>(&word, 1);
}

#if MATRIX == MATRIX_GFX11
KERNEL(128, 1) multiply_lanes(const AttentionArgs args, int distinct_lanes) {
  Words<8> a{}, b{};
  a.at[0] = gpu::pack(lane_index() % distinct_lanes, 0, Fp16{});
  b.at[0] = gpu::pack(2, 0, Fp16{});
  float d[8] = {};
  gpu::mma_16x16x16(d, a, b, Fp16{});
  result(args) = d[3];
}
#endif
