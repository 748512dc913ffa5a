// Shares tasks among threads. Which thread runs a task never changes its result.
#pragma once

#include <new>

#include "vector.h"

namespace cpu_attention {
namespace {

// Hands out runs of neighbouring tasks, which share data. The runs get shorter towards the end, so
// that the threads finish together.
class TaskQueue {
 public:
  TaskQueue(long long count, int threads) : count_(count), shares_(4LL * threads) {}

  bool take(long long& first, long long& end) {
    first = __atomic_load_n(&next_, __ATOMIC_RELAXED);
    do {
      if (first == count_) return false;
      end = first + max((count_ - first) / shares_, 1LL);
    } while (!__atomic_compare_exchange_n(&next_, &first, end, true, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    return true;
  }

 private:
  const long long count_, shares_;
  long long next_ = 0;
};

// Room on the heap for values that are too large for a stack, since an application's threads may
// have as little as 128 KiB. It is not initialised.
template <typename Value>
class Room {
  static_assert(std::is_trivially_destructible_v<Value>);

 public:
  explicit Room(long long count) : places_(count ? new Place[count] : nullptr) {}
  Room(const Room&) = delete;
  ~Room() { delete[] places_; }

  template <typename... Arguments>
  Value& make(long long index, const Arguments&... arguments) {
    return *new (places_ + index) Value(arguments...);
  }

  Value& operator[](long long index) const {
    return *std::launder(reinterpret_cast<Value*>(places_ + index));
  }

 private:
  struct alignas(Value) Place {
    char bytes[sizeof(Value)];
  };

  Place* const places_;
};

// Calls task(index, room), where the room is the thread's own and holds one Scratch.
//
// The team is always OpenMP's whole pool, which is PyTorch's too, and those beyond `threads` stay
// idle: libgomp ends the threads that a smaller team leaves out, and has to start them again.
template <typename Scratch, typename Task>
void for_each_task(long long count, int threads, const Task& task) {
  TaskQueue queue(count, threads);
  int joined = 0;
#pragma omp parallel if (threads > 1 && count > 1)
  if (__atomic_fetch_add(&joined, 1, __ATOMIC_RELAXED) < threads) {
    Room<Scratch> room(1);
    for (long long index, end; queue.take(index, end);) {
      for (; index < end; ++index) task(index, room);
    }
  }
}

}  // namespace
}  // namespace cpu_attention
