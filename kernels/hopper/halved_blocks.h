// K and V in fp32, as wgmma takes them. A kernel before turns each block of keys into scaled fp16
// parts, and leaves them in the workspace just as they will lie in shared memory.
#pragma once

#include "common/mask.h"
#include "hopper/tile.h"

// The blocks of a KV head that the band leaves, which are never none. Only these are halved.
DEVICE Range seen_blocks(const AttentionArgs& args) {
  const KeyRange keys = Sequence::dense(args, 0).keys_seen_by_any(0, args.q_len - 1);
  return {int(unsigned(keys.begin) / kKeys), ceil_div(keys.end, kKeys)};
}

// One of the two tensors. The workspace has all blocks of K, then their units, then the same for V.
template <class Panels>
class HalvedBlocks {
 public:
  DEVICE HalvedBlocks(const AttentionArgs& args, char* start)
      : start_(start), count_(args.batch * args.kv_heads * seen_blocks(args).count()) {}

  DEVICE char* parts(unsigned number) const { return start_ + number * sizeof(Panels); }
  // What the block's parts must be multiplied by to give its values.
  DEVICE float& unit(unsigned number) const {
    return reinterpret_cast<float*>(parts(count_))[number];
  }
  DEVICE char* end() const { return parts(count_) + round_up(count_, 32) * sizeof(float); }

 private:
  char* start_;
  unsigned count_;
};

DEVICE HalvedBlocks<KeyPanels> halved_keys(const AttentionArgs& args) {
  return {args, static_cast<char*>(args.workspace)};
}
DEVICE HalvedBlocks<ValuePanels> halved_values(const AttentionArgs& args) {
  return {args, halved_keys(args).end()};
}

// A tile that sees no key asks for key 0, and any block will do for it.
DEVICE unsigned block_number(const AttentionArgs& args, const Tile& tile, unsigned key) {
  const Range seen = seen_blocks(args);
  return (tile.batch * args.kv_heads + tile.kv_head) * seen.count() +
         greater(int(key / kKeys) - seen.begin, 0);
}

struct BlockUnits {
  DEVICE BlockUnits() {}
  DEVICE BlockUnits(const AttentionArgs& args, const Tile& tile, int key) {
    if constexpr (kParts == 1) return;
    keys = halved_keys(args).unit(block_number(args, tile, key));
    values = halved_values(args).unit(block_number(args, tile, key));
  }

  float keys = 1, values = 1;
};

#if DTYPE == DTYPE_FP32
constexpr int kHalvingWarps = 8;

DEVICE float block_max(float value) {
  __shared__ int maxima[kHalvingWarps];
  const int bits = gpu::warp_max(int(gpu::to_bits(value)));
  if (lane_index() == 0) maxima[warp_index()] = bits;
  gpu::sync_block();
  return gpu::from_bits(gpu::warp_max(maxima[lane_index() % kHalvingWarps]));
}

// Keys that no query sees become zeros, and take no part in the block's scale.
template <int kColumns, class Panels>
DEVICE void halve_block(const AttentionArgs& args, const void* tensor, const RowStrides& strides,
                        const HalvedBlocks<Panels>& halved) {
  constexpr int kRowChunks = part_column(kLow, kColumns) / 8, kThreads = kHalvingWarps * kWarpSize;
  constexpr int kPasses = ceil_div(kKeys * kRowChunks, kThreads);
  const unsigned number = gpu::block_x(), blocks = seen_blocks(args).count();
  const int kv_head = number / blocks % args.kv_heads,
            first = (seen_blocks(args).begin + number % blocks) * kKeys;
  const Sequence sequence = Sequence::dense(args, number / blocks / args.kv_heads);
  KeyRange kept = sequence.keys_seen_by_any(0, sequence.q_len - 1);
  if (is_padding_mask(args)) {
    const int group = args.heads / args.kv_heads;
    kept = trim_shared_padding(args, mask_row(args, sequence, kv_head * group, 0), group, kept);
  }
  auto row = [](int pass) { return (pass * kThreads + gpu::thread_index()) / kRowChunks; };
  auto column = [](int pass) { return (pass * kThreads + gpu::thread_index()) % kRowChunks * 8; };

  float values[kPasses][8] = {}, largest = 0;
  UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    const int key = first + row(pass);
    if (row(pass) >= kKeys || !kept.holds(key) || column(pass) >= kColumns) continue;
    const long long offset = sequence.key_offset(strides, kv_head, key) + column(pass);
    load_floats<8>(values[pass], static_cast<const float*>(tensor) + offset);
  }
  UNROLL for (int i = 0; i < 8 * kPasses; ++i) {
    largest = gpu::max(largest, gpu::abs(values[i / 8][i % 8]));
  }
  const Scaling scaling(block_max(largest));
  if (gpu::thread_index() == 0) halved.unit(number) = scaling.inverse;
  UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    if (row(pass) >= kKeys) break;
    UNROLL for (float& value : values[pass]) value *= scaling.factor;
    const Halved<8> chunk(values[pass]);
    UNROLL for (int part = 0; part < kParts; ++part) {
      const int offset = Panels::swizzled(row(pass), part_column(part, kColumns) + column(pass));
      gpu::store_global(halved.parts(number) + offset, chunk.part[part]);
    }
  }
}

DEVICE void halve_blocks(const AttentionArgs& args) {
  if (gpu::block_y() == 0) {
    halve_block<HEAD_DIM>(args, args.key, args.key_strides, halved_keys(args));
  } else {
    halve_block<V_HEAD_DIM>(args, args.value, args.value_strides, halved_values(args));
  }
}
#endif
