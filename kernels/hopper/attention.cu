// Flash attention for Hopper: a persistent grid of warp-specialised blocks, on TMA and wgmma.
#include "hopper/consumer.h"
#include "hopper/producer.h"

KERNEL(NTHREADS, OCCUPANCY)
attention(const __grid_constant__ AttentionArgs args,
          const __grid_constant__ sm90a::TensorMap query,
          const __grid_constant__ sm90a::TensorMap key,
          const __grid_constant__ sm90a::TensorMap value,
          const __grid_constant__ sm90a::TensorMap output, int section_heads) {
  const TensorMaps maps{query, key, value, output};
  if (gpu::thread_index() == 0) {
    shared().query_ring.init(kConsumerWarps);
    shared().key_ring.init(kConsumerWarps);
    shared().value_ring.init(kConsumerWarps);
    shared().tile_ring.init(kConsumerWarps + kLoaderWarps);
    UNROLL for (sm90a::Barrier& landed : shared().padded_values) landed.init(1);
  } else if (gpu::thread_index() == kWarpSize) {
    query.prefetch();
    key.prefetch();
    value.prefetch();
    output.prefetch();
  }
  sm90a::publish_barriers<CLUSTER>();
  gpu::let_next_kernel_start();

  // Only the producer waits: the consumers touch no memory before it has given them a tile.
  const int warpgroup = uniform(warp_index() / 4);
  if (warpgroup == 0) {
    sm90a::shrink_registers<kProducerRegisters>();
    gpu::wait_for_previous_kernel();
    produce(args, maps, section_heads);
  } else {
    sm90a::grow_registers<kConsumerRegisters>();
    Consumer(args, output, warpgroup - 1).run();
  }
}
