// One KV head, and the query rows that read it.
#pragma once

#include "elements.h"

namespace cpu_attention {
namespace {

// A program may include this kernel, so the shared headers' names must stay inside the namespace.
#include "common/dropout.h"
#include "common/score.h"
#include "common/sequence.h"

using Scoring = ScoreRule<Floats, tanh>;

#if MASK == MASK_BOOL
using MaskElement = unsigned char;
#elif MASK == MASK_BIAS_FP32
using MaskElement = float;
#else
using MaskElement = Element;
#endif

struct Row {
  const QueryElement* query;
  const MaskElement* mask;
  Element* output;
  float* lse;        // or null
  KeyRange visible;  // what the band shows; neither end decreases from one row to the next
  int head, position;
  unsigned dropout_word;
  float slope;   // ALiBi's
  int diagonal;  // the key that it measures distances from
};

// ALiBi for one row's scores of these keys.
INLINED Floats sloped(Floats scores, const Row& row, Ints keys) {
  const Floats offsets = __builtin_convertvector(keys - row.diagonal, Floats);
  return Scoring::sloped(scores, broadcast(row.slope), offsets);
}

// Divides numbers below 2^30 by a multiplication, since a page is looked up for every key.
class Divisor {
 public:
  explicit Divisor(int divisor)
      : shift_(62 - __builtin_clz(divisor)), factor_(ceil_div(1LL << shift_, divisor)) {}

  int quotient(int number) const { return number * factor_ >> shift_; }

 private:
  const int shift_;
  const long long factor_;
};

// The query heads of a group are numbered together, position by position, so that they share each
// pass over the keys and a tile of rows spans as little of the causal diagonal as it can.
class Head {
 public:
  Head(const AttentionArgs& args, const Sequence& sequence, int kv_head)
      : args_(args),
        sequence_(sequence),
        kv_head_(kv_head),
        descales_(args, sequence.batch, kv_head),
        page_size_(PAGED_KEYS ? args.page_size : 1),
        keys_(rows_of(args.key, args.key_strides)),
        values_(LATENT_VALUES ? keys_ : rows_of(args.value, args.value_strides)) {}

  // The rows of each KV head, from which the tasks are counted.
  static long long row_count(const AttentionArgs& args, const Sequence& sequence) {
    return 1LL * sequence.q_len * (args.heads / args.kv_heads);
  }

  const Sequence& sequence() const { return sequence_; }
  Scoring scoring() const { return Scoring(args_, descales_); }
  float output_gain() const { return Dropout::gain(args_) * (FP8_KEYS ? descales_.output : 1); }
  INLINED const KeyElement* key(int index) const { return find(keys_, index); }
  INLINED const KeyElement* value(int index) const { return find(values_, index); }

  // Finds up to `capacity` rows and returns how many. Copies of the last fill up its vector.
  int find_rows(long long first, int capacity, Row* rows) const {
    const int group = args_.heads / args_.kv_heads;
    const int count = min<long long>(capacity, row_count(args_, sequence_) - first);
    int position = first / group, member = first % group;
    for (int index = 0; index < count; ++index) {
      rows[index] = row(kv_head_ * group + member, position);
      if (++member == group) member = 0, ++position;
    }
    const int filled = min(round_up(count, kLanes), capacity);
    for (int index = count; index < filled; ++index) rows[index] = rows[count - 1];
    return count;
  }

 private:
  // This head's part of K or V.
  struct KeyRows {
    const KeyElement* first;
    long long page_stride, row_stride;
  };

  KeyRows rows_of(const void* tensor, const RowStrides& strides) const {
    const long long offset =
        PAGED_KEYS ? kv_head_ * strides.head : sequence_.key_offset(strides, kv_head_, 0);
    return {static_cast<const KeyElement*>(tensor) + offset, strides.batch, strides.row};
  }

  INLINED const KeyElement* find(const KeyRows& rows, int key) const {
    if (!PAGED_KEYS) return rows.first + key * rows.row_stride;
    const int index = page_size_.quotient(key), slot = key - index * args_.page_size;
    return rows.first + sequence_.page(args_, index) * rows.page_stride + slot * rows.row_stride;
  }

  template <typename Type, typename Void, typename Strides>
  Type* start(Void* tensor, const Strides& strides, int head, int position) const {
    return static_cast<Type*>(tensor) + sequence_.row_offset(strides, head, position);
  }

  INLINED Row row(int head, int position) const {
    return {start<const QueryElement>(args_.query, args_.query_strides, head, position),
            MASK == MASK_NONE
                ? nullptr
                : start<const MaskElement>(args_.mask, args_.mask_strides, head, position),
            start<Element>(args_.output, args_.output_strides, head, position),
            args_.lse ? args_.lse + sequence_.flat_row(args_, head, position) : nullptr,
            sequence_.keys_seen_by(position),
            head,
            position,
            WITH_DROPOUT ? Dropout(args_).of_row(sequence_.batch, head, position) : 0,
            alibi_slope(args_, sequence_.batch, head),
            sequence_.diagonal_key(position)};
  }

  const AttentionArgs& args_;
  const Sequence sequence_;
  const int kv_head_;
  const Descales descales_;
  const Divisor page_size_;
  const KeyRows keys_, values_;
};

// Zeroes these rows of every head of a packed tensor.
template <int kWidth>
void clear_rows(void* tensor, const RowStrides& strides, int heads, Range rows) {
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int head = 0; head < heads; ++head) {
      Element* first = static_cast<Element*>(tensor) + head * strides.head + row * strides.row;
      __builtin_memset(first, 0, kWidth * sizeof(Element));
    }
  }
}

// The keys that the band shows to any of these rows, which must be in order.
inline KeyRange visible_to_any(const Row* rows, int count) {
  return {rows[0].visible.begin, rows[count - 1].visible.end};
}

}  // namespace
}  // namespace cpu_attention
