// A copy of a boolean mask at one bit for each element, which the summary of common/mask_blocks.h
// can write as it reads. It is an eighth of the size, and aligned however the mask is laid out.
#pragma once

#include "common/mask_cells.h"

using CellBits = unsigned short;  // one row of a cell; bit k is its key k

// The bits of one batch entry and head. Cells that a row's band does not reach are left unwritten,
// and a sector past the end of any row may be read.
class MaskBits {
 public:
  static constexpr bool kIsKept = true;

  MaskBits() = default;
  // `offset` is the copy's place in the workspace, in 16 bytes.
  DEVICE MaskBits(const AttentionArgs& args, int offset, int batch, int head)
      : first_(8LL * offset + mask_plane(args, batch, head) * plane_cells(args)) {}

  DEVICE CellBits* at(const AttentionArgs& args, unsigned row, unsigned key) const {
    const unsigned pitch = args.mask_strides.row ? row_cells(args) : 0;
    return static_cast<CellBits*>(args.workspace) + first_ + key / kCellKeys + 1ULL * row * pitch;
  }

  // Where the copy ends, in 16 bytes.
  DEVICE static int end(const AttentionArgs& args, int offset) {
    const int planes = mask_plane(args, args.batch - 1, args.heads - 1) + 1;
    return offset + (planes * plane_cells(args) + kSectorCells) * sizeof(CellBits) / 16;
  }

 private:
  static constexpr int kSectorCells = 32 / sizeof(CellBits);

  DEVICE static unsigned row_cells(const AttentionArgs& args) {
    return ceil_div(args.kv_len, kSectorCells * kCellKeys) * kSectorCells;
  }
  DEVICE static long long plane_cells(const AttentionArgs& args) {
    return 1LL * (args.mask_strides.row ? args.q_len : 1) * row_cells(args);
  }

  long long first_;  // a pointer that had been through shared memory would need slower loads
};

// What the summary takes in its place where no copy is wanted.
struct NoMaskBits {
  static constexpr bool kIsKept = false;

  NoMaskBits() = default;
  DEVICE NoMaskBits(const AttentionArgs&, int, int, int) {}
  DEVICE static int end(const AttentionArgs&, int offset) { return offset; }
};
