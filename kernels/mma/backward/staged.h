// Rows of Q, K, V or dO on their way from global memory into a SharedMatrix.
#pragma once

#include "common/sequence.h"
#include "mma/backward/parts.h"

// A thread always takes the same eight columns, in rounds down the rows. The 32 bytes of eight fp32
// values land where their two parts will lie, so a thread splits them without waiting for others.
template <int kHeight, int kDim>
struct Staged {
  static constexpr int kWidth = round_up(kDim, 16);
  using Matrix = SharedMatrix<kHeight, kWidth>;

  // `source` is the first row. Those outside `kept`, counted from there, become zeros.
  DEVICE void copy(const Element* source, long long stride, Range kept) const {
    source += first_row() * stride + column();
    for_each_round([&](int down) {
      const bool valid = kept.holds(first_row() + down) && (kDim == kWidth || column() < kDim);
      UNROLL for (int part = 0; part < kParts; ++part) {
        gpu::copy_async(place(down, part), source + 4 * part, valid);
      }
      source += kRoundRows * stride;
    });
  }

  // These two are for fp32, once the thread's own copies have landed.
  DEVICE float largest() const {
    float found = 0;
    for_each_round([&](int down) {
      float values[8];
      read(values, down);
      UNROLL for (float value : values) found = gpu::max(found, gpu::abs(value));
    });
    return found;
  }

  DEVICE void split(Scale scale) {
    matrix.unit = scale.unit;
    for_each_round([&](int down) {
      float values[8];
      read(values, down);
      Words<4> parts[kParts];
      round_to_parts<8>(parts, values, scale.factor);
      UNROLL for (int part = 0; part < kParts; ++part) * place(down, part) = parts[part];
    });
  }

  Matrix matrix;

 private:
  static constexpr int kRowThreads = kWidth / 8, kRoundRows = NTHREADS / kRowThreads;

  DEVICE static int first_row() { return unsigned(gpu::thread_index()) / kRowThreads; }
  DEVICE static int column() { return unsigned(gpu::thread_index()) % kRowThreads * 8; }

  template <class Visit>
  DEVICE static void for_each_round(Visit visit) {
    if (NTHREADS % kRowThreads != 0 && first_row() >= kRoundRows) return;
    UNROLL for (int down = 0; down < kHeight; down += kRoundRows) {
      if (down + kRoundRows <= kHeight || first_row() + down < kHeight) visit(down);
    }
  }

  // The layout repeats every eight rows.
  DEVICE Words<4>* place(int down, int part) const {
    char* near = matrix.part(part).at(first_row() + down % 8, column());
    return reinterpret_cast<Words<4>*>(near + down / 8 * 8 * Matrix::kPitch);
  }

  DEVICE void read(float* values, int down) const {
    UNROLL for (int part = 0; part < kParts; ++part) {
      load_floats<4>(values + 4 * part, reinterpret_cast<const float*>(place(down, part)));
    }
  }
};

// The same rows of two tensors: K and V, or Q and dO.
template <int kHeight>
struct StagedPair {
  using First = Staged<kHeight, HEAD_DIM>;
  using Second = Staged<kHeight, V_HEAD_DIM>;
  static constexpr int kBytes = First::Matrix::kBytes + Second::Matrix::kBytes;

  DEVICE explicit StagedPair(char* base) : first{{base}}, second{{base + First::Matrix::kBytes}} {}

  // Turns fp32 values into scaled parts, and makes those readable by the whole block.
  DEVICE void split() {
    const ScalePair scales = agree_on_scales(first.largest(), second.largest(), Scratch::kInputs);
    first.split(scales.first);
    second.split(scales.second);
    gpu::sync_block();
  }

  First first;
  Second second;
};
