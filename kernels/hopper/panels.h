// Tiles in shared memory.
#pragma once

#include "common/numbers.h"
#include "common/sm90a_wgmma.h"

// Rows of a tensor as TMA and wgmma want them: panels of 64 columns, swizzled.
template <int kRows, int kColumns>
struct alignas(1024) Panels {
  static constexpr int kWidth = 64, kCount = ceil_div(kColumns, kWidth);
  static constexpr int kRowBytes = 128, kPanelBytes = kRows * kRowBytes;

  // The byte offset of an element, before swizzling. `column` must be a multiple of 8. Swizzling
  // changes nothing where `row` is a multiple of 8 too.
  DEVICE static constexpr int offset(int row, int column) {
    return column / kWidth * kPanelBytes + row * kRowBytes + column % kWidth * 2;
  }

  // The swizzled address, for any row.
  DEVICE char* at(int row, int column) { return bytes + (offset(row, column) ^ row % 8 * 16); }

  char bytes[kCount * kPanelBytes];
};

template <int kRows, int kColumns>
DEVICE sm90a::Descriptor describe(const Panels<kRows, kColumns>& panels) {
  return {panels.bytes, Panels<kRows, kColumns>::kPanelBytes};
}
