// Warp-wide instructions, asynchronous copies and rounding.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "block.h"

namespace emulator {
namespace {

template <class Operands>
Operands& operands_of(const Thread& lane) {
  return *static_cast<Operands*>(lane.operands);
}

void require_shared_chunk(const void* address) {
  const auto offset = static_cast<const char*>(address) - place.shared;
  if (offset < 0 || offset + 16 > launch.shared_bytes) fault("went outside its shared memory");
  if (offset % 16) fault("made a misaligned access");
}

struct Shuffle {
  unsigned value;
  int lane;
  unsigned result;
};

void run_shuffle(Thread* warp) {
  for (int lane = 0; lane < launch.warp_size; ++lane) {
    Shuffle& ours = operands_of<Shuffle>(warp[lane]);
    ours.result = operands_of<Shuffle>(warp[ours.lane & (launch.warp_size - 1)]).value;
  }
}

void run_warp_max(Thread* warp) {
  int most = INT32_MIN;
  for (int lane = 0; lane < launch.warp_size; ++lane)
    most = std::max(most, operands_of<int>(warp[lane]));
  for (int lane = 0; lane < launch.warp_size; ++lane) operands_of<int>(warp[lane]) = most;
}

struct MatrixLoad {
  unsigned* words;
  const uint16_t* row;
};

// ldmatrix.x4: eight lanes give the rows of each matrix, and four lanes receive each row.
template <bool kTransposed>
void run_matrix_load(Thread* warp) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    auto element = [&](int row, int column) -> unsigned {
      if (kTransposed) std::swap(row, column);
      return operands_of<MatrixLoad>(warp[8 * matrix + row]).row[column];
    };
    for (int lane = 0; lane < 32; ++lane) {
      const int row = lane / 4, column = lane % 4 * 2;
      operands_of<MatrixLoad>(warp[lane]).words[matrix] =
          element(row, column) | element(row, column + 1) << 16;
    }
  }
}

struct MatrixStore {
  const unsigned* words;
  uint16_t* row;
};

// stmatrix.x4.trans: eight lanes give the rows of each matrix, and four lanes hold each column.
void run_matrix_store(Thread* warp) {
  for (int lane = 0; lane < 32; ++lane) {
    const int matrix = lane / 8, row = lane % 8;
    for (int column = 0; column < 8; ++column) {
      const unsigned word = operands_of<MatrixStore>(warp[4 * column + row / 2]).words[matrix];
      operands_of<MatrixStore>(warp[lane]).row[column] = word >> row % 2 * 16;
    }
  }
}

const Layout& layout_for(const Product& product) {
  for (int i = 0; i < launch.layout_count; ++i) {
    const Layout& layout = launch.layouts[i];
    if (layout.columns == product.columns && layout.depth == product.depth &&
        layout.a_values == 2 * product.a_words && layout.b_values == 2 * product.b_words)
      return layout;
  }
  fault("used a matrix instruction that this GPU lacks");
}

// Collects one operand from the lanes. An element that two lanes hold must be the same in both.
void gather(float* matrix, Thread* warp, const unsigned* Product::* words,
            const unsigned char* places, int values) {
  int bits[256];
  std::fill_n(bits, 256, -1);
  for (int lane = 0; lane < launch.warp_size; ++lane) {
    const Product& product = operands_of<Product>(warp[lane]);
    for (int i = 0; i < values; ++i) {
      const int at = *places++, value = (product.*words)[i / 2] >> i % 2 * 16 & 0xffff;
      if (bits[at] >= 0 && bits[at] != value)
        fault("is in a wave whose halves hold different inputs");
      bits[at] = value;
      matrix[at] = product.bf16 ? from_bf16(value) : from_fp16(value);
    }
  }
}

void run_product(Thread* warp) {
  const Layout& layout = layout_for(operands_of<Product>(*warp));
  float a[16][16], b[16][16] = {};
  double sums[16][16] = {};
  gather(*a, warp, &Product::a, layout.a, layout.a_values);
  gather(*b, warp, &Product::b, layout.b, layout.b_values);
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < layout.depth; ++k)
      for (int column = 0; column < 16; ++column) sums[row][column] += a[row][k] * b[k][column];
  const unsigned char* at = layout.d;
  for (int lane = 0; lane < launch.warp_size; ++lane) {
    float* d = operands_of<Product>(warp[lane]).d;
    for (int i = 0; i < layout.d_values; ++i, ++at) d[i] += sums[*at / 16][*at % 16];
  }
}

}  // namespace

unsigned shuffle(unsigned value, int lane) {
  Shuffle operands{value, lane};
  execute(run_shuffle, &operands);
  return operands.result;
}

int warp_max(int value) {
  execute(run_warp_max, &value);
  return value;
}

void load_matrices(unsigned* words, const void* shared_row, bool transposed) {
  require_shared_chunk(shared_row);
  MatrixLoad operands{words, static_cast<const uint16_t*>(shared_row)};
  execute(transposed ? run_matrix_load<true> : run_matrix_load<false>, &operands);
}

void store_matrices_transposed(void* shared_row, const unsigned* words) {
  require_shared_chunk(shared_row);
  MatrixStore operands{words, static_cast<uint16_t*>(shared_row)};
  execute(run_matrix_store, &operands);
}

void multiply(const Product& product) { execute(run_product, const_cast<Product*>(&product)); }

// A copy may land at any time, so its target holds NaN from now until it has been waited for.
void copy_async(void* shared, const void* global, bool valid) {
  require_shared_chunk(shared);
  if (valid && reinterpret_cast<uintptr_t>(global) % 16) fault("made a misaligned access");
  std::memset(shared, 0xff, 16);
  running->copies.push_back({shared, valid ? global : nullptr, running->committed_groups});
}

void commit_copies() { ++running->committed_groups; }

void wait_for_copies(int pending_groups) {
  static constexpr char kZeros[16] = {};
  std::vector<Copy>& copies = running->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < running->committed_groups - pending_groups; ++copy)
    std::memcpy(copy->shared, copy->global ? copy->global : kZeros, 16);
  copies.erase(copies.begin(), copy);
}

unsigned to_bf16(float value) {
  const unsigned bits = to_bits(value), kept = bits >> 16, dropped = bits & 0xffff;
  return std::isnan(value) ? 0x7fff : kept + (dropped + kept % 2 > 0x8000);
}

unsigned to_fp16(float value) {
  const unsigned sign = to_bits(value) >> 16 & 0x8000;
  const float size = std::fabs(value);
  if (!(size < 65520)) return std::isnan(value) ? 0x7fff : sign | 0x7c00;
  const int exponent = std::max(int(to_bits(size) >> 23) - 127, -14);
  const int steps = std::rint(size * from_bits((127 + 10 - exponent) << 23));
  return sign | (((exponent + 14) << 10) + steps);
}

}  // namespace emulator
