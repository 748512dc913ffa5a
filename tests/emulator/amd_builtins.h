// Models of the instructions that kernels/common/arch/amd_lanes.h uses. Each takes its operands in
// the hardware's encoding, so a wrong constant there gives a wrong answer. A row is 16 lanes.
#pragma once

// All lanes are active and all rows and banks enabled, so `old` and the flags have no effect.
inline int __builtin_amdgcn_update_dpp(int /*old*/, int value, int control, int rows, int banks,
                                       bool) {
  if (rows != 0xf || banks != 0xf) __builtin_trap();
  const int lane = thread_index(), row = lane & ~15, amount = control & 15;
  if (control < 0x100)
    return shuffle(value, (lane & ~3) + (control >> lane % 4 * 2 & 3));         // quad_perm
  if (control >> 4 == 0x12) return shuffle(value, row + (lane - amount & 15));  // row_ror
#if !defined(__GFX9__)
  if (control >> 4 == 0x16) return shuffle(value, lane ^ amount);  // row_xmask
#endif
  __builtin_trap();
}

#if !defined(__GFX9__)
// Four bits for each lane of a row name its source in the other row.
inline int __builtin_amdgcn_permlanex16(int /*old*/, int value, unsigned low, unsigned high, bool,
                                        bool) {
  const int lane = thread_index();
  return shuffle(value, (~lane & 16) + ((lane & 8 ? high : low) >> lane % 8 * 4 & 15));
}
#endif

// Each byte of the selector names one of the eight bytes of high:low.
inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selector) {
  const unsigned long long bytes = 1ULL * high << 32 | low;
  unsigned word = 0;
  for (int bit = 0; bit < 32; bit += 8) word |= (bytes >> (selector >> bit & 7) * 8 & 0xff) << bit;
  return word;
}
