// Summarises a mask, and writes what the reader then gives into the output.
#include "common/mask_blocks.h"

MASK_BLOCKS_ENTRY(summarise)

// The grid is [tiles of `rows` rows, heads, batch]. Each tile gets 32 words.
template <class Bits>
DEVICE void write_words(const AttentionArgs& args, int offset, int rows) {
  const MaskBlocks blocks(args, Bits::end(args, offset), gpu::block_z(), gpu::block_y());
  const int first = gpu::block_x() * rows, thread = gpu::thread_index();
  const int tile = (gpu::block_z() * args.heads + gpu::block_y()) * gpu::grid_x() + gpu::block_x();
  if (thread >= 32) return;
  static_cast<MaskWords*>(args.output)[32 * tile + thread] =
      blocks.words({first, first + rows}, thread);
}

KERNEL(64, 1) read_back(const AttentionArgs args, int offset, int rows) {
  write_words<NoMaskBits>(args, offset, rows);
}

#if MASK == MASK_BOOL
KERNEL(1024, 1) summarise_with_bits(const AttentionArgs args, int offset, int teams, int parts) {
  summarise_mask<MaskBits>(args, offset, teams, parts);
}

// It also writes the mask again from its bits, a float for each element, as the log-sum-exp.
KERNEL(64, 1) read_back_with_bits(const AttentionArgs args, int offset, int rows) {
  write_words<MaskBits>(args, offset, rows);
  const MaskBits bits(args, offset, gpu::block_z(), gpu::block_y());
  const int first = gpu::block_x() * rows, plane = gpu::block_z() * args.heads + gpu::block_y();
  for (int row = first; row < lesser(first + rows, args.q_len); ++row) {
    for (int key = gpu::thread_index(); key < args.kv_len; key += 64) {
      args.lse[(1LL * plane * args.q_len + row) * args.kv_len + key] =
          *bits.at(args, row, key) >> key % kCellKeys & 1;
    }
  }
}
#endif
