// Exchanges between the lanes of an AMD wave. HIP's shuffles all go through LDS, but within a row
// of 16 lanes, and on RDNA between the two rows, the vector ALU can do the same. The emulator runs
// this file too, over its own models of the instructions. It is included inside namespace gpu.
#pragma once

template <int kControl>
DEVICE int permute_in_row(int value) {
  return __builtin_amdgcn_update_dpp(0, value, kControl, 0xf, 0xf, true);
}

// Where `lanes` is a constant, only one of these cases is compiled.
DEVICE int shuffle_xor(int value, int lanes) {
  if (lanes == 1) return permute_in_row<0b10'11'00'01>(value);  // quad_perm:[1,0,3,2]
  if (lanes == 2) return permute_in_row<0b01'00'11'10>(value);  // quad_perm:[2,3,0,1]
  if (lanes == 8) return permute_in_row<0x128>(value);          // row_ror:8
#if !defined(__GFX9__)
  if (lanes == 4) return permute_in_row<0x164>(value);  // row_xmask:4
  if (lanes == 16)
    return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, false, true);
#endif
  return shuffle(value, thread_index() % kWarpSize ^ lanes);
}

DEVICE float shuffle_xor(float value, int lanes) {
  return __builtin_bit_cast(float, shuffle_xor(__builtin_bit_cast(int, value), lanes));
}

// The low halves of two words (half 0) or their high halves (1), in one word.
DEVICE unsigned join_halves(unsigned first, unsigned second, int half) {
  return __builtin_amdgcn_perm(second, first, half ? 0x07060302 : 0x05040100);
}
