// One KV head, and the query rows that read it.
#pragma once

#include "elements.h"

namespace cpu_attention {
namespace {

// A program may include this kernel, so the shared headers' names must stay inside the namespace.
#include "common/dropout.h"
#include "common/sequence.h"

#if MASK == MASK_BOOL
using MaskElement = unsigned char;
#elif MASK == MASK_BIAS_FP32
using MaskElement = float;
#else
using MaskElement = Element;
#endif

struct Row {
  const Element* query;
  const MaskElement* mask;
  Element* output;
  float* lse;        // or null
  KeyRange visible;  // what the band shows; neither end decreases from one row to the next
  int head;
  unsigned dropout_word;
};

// The query heads of a group are numbered together, position by position, so that they share each
// pass over the keys and a tile of rows spans as little of the causal diagonal as it can.
class Head {
 public:
  Head(const AttentionArgs& args, long long index)
      : args_(args),
        sequence_(Sequence::dense(args, index / args.kv_heads)),
        kv_head_(index % args.kv_heads),
        keys_(first_key(args.key, args.key_strides)),
        values_(first_key(args.value, args.value_strides)),
        key_stride_(args.key_strides.row),
        value_stride_(args.value_strides.row) {}

  // The rows of each KV head, from which the tasks are counted.
  static long long row_count(const AttentionArgs& args) {
    return 1LL * args.q_len * (args.heads / args.kv_heads);
  }

  const Sequence& sequence() const { return sequence_; }
  const Element* key(int index) const { return keys_ + index * key_stride_; }
  const Element* value(int index) const { return values_ + index * value_stride_; }

  // Fills `capacity` rows and returns how many are real. The others repeat the last real one.
  int find_rows(long long first, int capacity, Row* rows) const {
    const int group = args_.heads / args_.kv_heads;
    const int count = min<long long>(capacity, 1LL * sequence_.q_len * group - first);
    int position = first / group, member = first % group;
    for (int index = 0; index < count; ++index) {
      rows[index] = row(kv_head_ * group + member, position);
      if (++member == group) member = 0, ++position;
    }
    for (int index = count; index < capacity; ++index) rows[index] = rows[count - 1];
    return count;
  }

 private:
  const Element* first_key(const void* tensor, const RowStrides& strides) const {
    return static_cast<const Element*>(tensor) + sequence_.key_offset(strides, kv_head_, 0);
  }

  template <typename Type, typename Void, typename Strides>
  Type* start(Void* tensor, const Strides& strides, int head, int position) const {
    return static_cast<Type*>(tensor) + sequence_.row_offset(strides, head, position);
  }

  Row row(int head, int position) const {
    return {start<const Element>(args_.query, args_.query_strides, head, position),
            MASK == MASK_NONE
                ? nullptr
                : start<const MaskElement>(args_.mask, args_.mask_strides, head, position),
            start<Element>(args_.output, args_.output_strides, head, position),
            args_.lse ? args_.lse + sequence_.flat_row(args_, head, position) : nullptr,
            sequence_.keys_seen_by(position),
            head,
            Dropout(args_).of_row(sequence_.batch, head, position)};
  }

  const AttentionArgs& args_;
  const Sequence sequence_;
  const int kv_head_;
  const Element *const keys_, *const values_;
  const long long key_stride_, value_stride_;
};

// The keys that the band shows to any of these rows, which must be in order.
inline KeyRange visible_to_any(const Row* rows, int count) {
  return {rows[0].visible.begin, rows[count - 1].visible.end};
}

}  // namespace
}  // namespace cpu_attention
