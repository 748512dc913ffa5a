// Which keys a query may see under a causal mask or a window.
#pragma once

#include "common/numbers.h"

// Keys from `begin` up to, but without, `end`.
struct KeyRange {
  int begin, end;

  DEVICE bool empty() const { return begin >= end; }
  DEVICE bool holds(int key) const { return begin <= key && key < end; }
  DEVICE bool covers(KeyRange other) const { return begin <= other.begin && other.end <= end; }
  DEVICE KeyRange within(KeyRange other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
  // The shortest range that covers both.
  DEVICE KeyRange joined(KeyRange other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {lesser(begin, other.begin), greater(end, other.end)};
  }
};

// The keys that at least one query from `first_row` to `last_row` sees. Both are below q_len.
DEVICE KeyRange keys_seen_by_any(const AttentionArgs& args, int first_row, int last_row) {
  return {greater(first_row + args.band_first, 0),
          lesser(last_row + args.band_last, args.kv_len - 1) + 1};
}

// The keys that all of them see, which therefore need no test.
DEVICE KeyRange keys_seen_by_all(const AttentionArgs& args, int first_row, int last_row) {
  return keys_seen_by_any(args, last_row, first_row);
}

DEVICE KeyRange keys_seen_by(const AttentionArgs& args, int row) {
  return keys_seen_by_any(args, row, row);
}
