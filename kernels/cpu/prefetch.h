// Fetches rows into the cache ahead of their use. The hardware does not, if they lie far apart.
#pragma once

#include "vector.h"

namespace cpu_attention {
namespace {

constexpr int kLineBytes = 64;

template <int kElements, typename Type>
INLINED void prefetch_row(const Type* row) {
  UNROLLED for (int byte = 0; byte < kElements * int{sizeof(Type)}; byte += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const char*>(row) + byte, 0, 2);
  }
}

// A list of cache lines, fetched a few at a time between pieces of arithmetic, since asking for all
// at once would stall. What does not fit in the list is left out.
class Prefetcher {
 public:
  void clear() { count_ = next_ = 0; }

  // Lists `elements` values from each of row(0) to row(rows - 1).
  template <typename Function>
  INLINED void add(int rows, int elements, const Function& row) {
    const int lines = ceil_div<unsigned>(elements * sizeof *row(0), kLineBytes);
    rows = min(rows, (kCapacity - count_) / lines);
    const char** listed = lines_ + count_;
    for (int index = 0; index < rows; ++index) {
      const char* bytes = reinterpret_cast<const char*>(row(index));
      for (int line = 0; line < lines; ++line) *listed++ = bytes + line * kLineBytes;
    }
    count_ += rows * lines;
  }

  void spread_over(int turns) { per_turn_ = ceil_div(count_, turns); }

  INLINED void turn() {
    const int end = min(next_ + per_turn_, count_);
    for (int line = next_; line < end; ++line) __builtin_prefetch(lines_[line], 0, 2);
    next_ = end;
  }

 private:
  static constexpr int kCapacity = 4096;

  int count_ = 0, next_ = 0, per_turn_ = 0;
  const char* lines_[kCapacity];
};

}  // namespace
}  // namespace cpu_attention
