// A step's elements of the mask in shared memory. A bias's gradient can leave from the same place.
#pragma once

#include "mma/backward/matrix.h"
#include "mma/backward/walks.h"

template <class T>
DEVICE T rounded_to(float value) {
  if constexpr (sizeof(T) == 2) {
    return T{static_cast<unsigned short>(gpu::pack(value, 0, T{}))};
  } else {
    return T(value);
  }
}

// The bias's gradient at the step's first row and key.
DEVICE MaskElement* mask_gradient_at(const BackwardArgs& args, const Step& step) {
  const MaskStrides& strides = args.mask_gradient_strides;
  return static_cast<MaskElement*>(args.mask_gradient) + step.first_key * strides.key +
         step.sequence(args).row_offset(strides, step.head, step.first_row);
}

// Where the bias's gradient is the very factor that dQ needs, one copy serves both.
constexpr bool kGradientsReplaceBias =
    MASK_GRADIENT && sizeof(MaskElement) == 2 && !SOFTCAP && TEAM_WARPS == 1 && !kOnAmd;

// It has a row for each query, as the mask does, and so is the transpose of the scores.
struct MaskTile {
  static constexpr int kPitch = NBATCH_FA * sizeof(MaskElement) + 16;
  static constexpr int kBytes = MASK == MASK_NONE ? 0 : TILE_Q * kPitch;

  DEVICE MaskElement& operator()(int row, int key) const {
    return reinterpret_cast<MaskElement*>(base + row * kPitch)[key];
  }
  DEVICE char* at(int tile_row, int tile_column, unsigned row, unsigned key) const {
    return gpu::anchored(reinterpret_cast<char*>(&(*this)(row, key))) + 16 * tile_row * kPitch +
           16 * tile_column * sizeof(MaskElement);
  }

  // Whether the first row stands for all. A gradient needs every row as a place to be written.
  DEVICE static bool is_one_row(const BackwardArgs& args) {
    return !MASK_GRADIENT && is_padding_mask(args);
  }

  DEVICE void copy_in(const BackwardArgs& args, const Step& step) const {
    const MaskStrides& strides = args.mask_strides;
    const MaskElement* source = mask_row(args, step.sequence(args), step.head, step.first_row) +
                                step.first_key * strides.key;
    if (is_one_row(args)) {
      for (int key = gpu::thread_index(); key < NBATCH_FA; key += NTHREADS)
        (*this)(0, key) = key < step.keys(args) ? source[key * strides.key] : MaskElement{};
    } else if (mask_is_aligned(args, 16) && ends_on_a_chunk(args, step)) {
      for_each<kChunk>(args, step, [&](int row, int key, bool exists) {
        gpu::copy_async(&(*this)(row, key), source + row * strides.row + key, exists);
      });
    } else {
      for_each<1>(args, step, [&](int row, int key, bool exists) {
        (*this)(row, key) = exists ? source[row * strides.row + key * strides.key] : MaskElement{};
      });
    }
  }

  // The biases for the tile of scores at (key_tile, query_tile), in the order of its registers.
  template <bool kOneRow>
  DEVICE void read(float* biases, int key_tile, int query_tile) const {
    if constexpr (!kOneRow && !kOnAmd && sizeof(MaskElement) == 2) {
      const Operand words = load_left_down(*this, query_tile, key_tile);
      UNROLL for (int i = 0; i < kLaneValues; ++i) biases[i] = unpack<Half>(words.at, i);
    } else {
      Sums<1, 1>::for_each([&](int, int, int i, int key, int row) {
        biases[i] = mask_bias((*this)(kOneRow ? 0 : 16 * query_tile + row, 16 * key_tile + key));
      });
    }
  }

  // Replaces those biases, which no other warp reads.
  DEVICE void write(const float* gradients, int key_tile, int query_tile) const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if constexpr (sizeof(MaskElement) == 2) {
      return gpu::store_matrices_transposed(row_for_transposing(*this, query_tile, key_tile),
                                            pack_floats<kLaneValues, Half>(gradients));
    }
#endif
    Sums<1, 1>::for_each([&](int, int, int i, int key, int row) {
      (*this)(16 * query_tile + row, 16 * key_tile + key) = rounded_to<MaskElement>(gradients[i]);
    });
  }

  // What was written, as a left factor from `first_tile` of the rows on.
  DEVICE MaskTile from_tile(int first_tile) const { return {base + 16 * first_tile * kPitch}; }
  DEVICE Operand left(int m, int k, int /*part*/) const { return load_left(*this, m, k); }

  // Stores what was written, or zeros, in the bias's gradient. The block's kThreads call this.
  template <bool kZeros, int kThreads = NTHREADS>
  DEVICE void copy_out(const BackwardArgs& args, const Step& step) const {
    MaskElement* target = mask_gradient_at(args, step);
    const long long stride = args.mask_gradient_strides.row;
    if ((reinterpret_cast<unsigned long long>(target) | stride * sizeof(MaskElement)) % 16 == 0 &&
        ends_on_a_chunk(args, step)) {
      for_each<kChunk, kThreads>(args, step, [&](int row, int key, bool exists) {
        const Words<4> chunk = kZeros ? Words<4>{} : reinterpret_cast<Words<4>&>((*this)(row, key));
        if (exists) gpu::store_global(target + row * stride + key, chunk);
      });
    } else {
      for_each<1, kThreads>(args, step, [&](int row, int key, bool exists) {
        if (exists) target[row * stride + key] = kZeros ? MaskElement{} : (*this)(row, key);
      });
    }
  }

  char* base;

 private:
  static constexpr int kChunk = 16 / sizeof(MaskElement);

  DEVICE static bool ends_on_a_chunk(const BackwardArgs& args, const Step& step) {
    return lesser(step.keys(args), NBATCH_FA) % kChunk == 0;
  }

  // Deals out the tile to the block's threads, in runs of kRun keys.
  template <int kRun, int kThreads = NTHREADS, class Visit>
  DEVICE static void for_each(const BackwardArgs& args, const Step& step, Visit visit) {
    constexpr int kRowRuns = NBATCH_FA / kRun, kRuns = TILE_Q * kRowRuns;
    constexpr int kUnrolled = kRun == 1 ? 4 : ceil_div(kRuns, kThreads);
    const unsigned thread = gpu::thread_index();
    NO_UNROLL for (unsigned first = 0; first < kRuns; first += kUnrolled * kThreads) {
      UNROLL for (int i = 0; i < kUnrolled; ++i) {
        const unsigned round = first + i * kThreads;
        if (kRuns % (kUnrolled * kThreads) != 0 && round + thread >= kRuns) continue;
        constexpr bool kWholeRows = kThreads % kRowRuns == 0;  // so a thread keeps its keys
        const int row =
            kWholeRows ? round / kRowRuns + thread / kRowRuns : (round + thread) / kRowRuns;
        const int key = (kWholeRows ? thread : round + thread) % kRowRuns * kRun;
        visit(row, key, row < step.rows(args) && key < step.keys(args));
      }
    }
  }
};
