// Tiles in shared memory.
#pragma once

#include "common/numbers.h"
#include "common/sm90a_async.h"
#include "common/sm90a_wgmma.h"

// Rows of a tensor as TMA and wgmma want them: panels of 128 bytes a row, swizzled.
template <int kRows, int kColumns, int kElementBytes = 2>
struct alignas(1024) Panels {
  static constexpr int kWidth = 128 / kElementBytes, kCount = ceil_div(kColumns, kWidth);
  static constexpr int kRowBytes = 128, kPanelBytes = kRows * kRowBytes;

  // The byte offset of an element, before swizzling. It must begin 16 aligned bytes. Swizzling
  // changes nothing where `row` is a multiple of 8 too.
  DEVICE static constexpr int offset(int row, int column) {
    return column / kWidth * kPanelBytes + row * kRowBytes + column % kWidth * kElementBytes;
  }

  // The same after swizzling, for any row.
  DEVICE static int swizzled(int row, int column) { return offset(row, column) ^ row % 8 * 16; }
  DEVICE char* at(int row, int column) { return bytes + swizzled(row, column); }

  char bytes[kCount * kPanelBytes];
};

template <class Panels>
DEVICE sm90a::Descriptor describe(const Panels& panels) {
  return {panels.bytes, Panels::kPanelBytes};
}

// Copies the rows of one TMA box into every panel, from `row` on. What lies past the tensor's ends
// arrives as zeros.
template <int kBlocks, class Panels>
DEVICE void load_box(Panels& panels, int row, const sm90a::TensorMap& map, sm90a::Corner corner,
                     sm90a::Barrier& landed) {
  UNROLL for (int panel = 0; panel < panels.kCount; ++panel) {
    corner.column = panel * panels.kWidth;
    map.load<kBlocks>(panels.bytes + panels.offset(row, corner.column), corner, landed);
  }
}
