// Streams K and V through a ring of NSTAGES slots in shared memory. A step's slices come in order,
// K's and then V's, and while one is in use the next NSTAGES - 1 are on their way.
#pragma once

#include "mma/padding.h"

// The addresses from which one thread copies K or V, whose rows have kDim elements.
template <int kDim, int kWidth>
class Stream {
 public:
  using Slice = Staged<NBATCH_FA, kWidth, true>;

  DEVICE Stream(Rows<const Element> rows, KeyRange keys)
      : next_(rows[{0, unsigned(keys.begin + Slice::first_row())}] + Slice::column()),
        row_bytes_(rows.row_bytes) {}

  // Calls visit(pass, source, valid) for the thread's chunks of a slice of this step. What lies
  // past the keys or the head is not valid, and must become zero: a weight of 0 would not hide a
  // NaN.
  template <class Visit>
  DEVICE void for_each_chunk(int slice, int keys_left, Visit visit) const {
    const bool in_head = (slice + 1) * kWidth <= kDim || slice * kWidth + Slice::column() < kDim;
    const int rows_left = in_head ? keys_left - Slice::first_row() : 0;
    const Element* source = next_ + slice * kWidth;
    UNROLL for (int pass = 0; pass < Slice::kPasses; ++pass) {
      if (Slice::takes_part(pass)) visit(pass, source, pass * Slice::kPassRows < rows_left);
      source = Rows<const Element>::moved(source, Slice::kPassRows * row_bytes_);
    }
  }

  DEVICE void next_step() { next_ = Rows<const Element>::moved(next_, NBATCH_FA * row_bytes_); }

 private:
  const Element* next_;
  long long row_bytes_;
};

class Pipeline {
 public:
  static constexpr int kAhead = NSTAGES - 1;

  DEVICE Pipeline(const AttentionArgs& args, const Work& work, const Padding& padding)
      : keys_(work.key_rows(args, args.key, args.key_strides, StagedKeys::head()), work.keys),
        values_(work.key_rows(args, args.value, args.value_strides, StagedValues::head()),
                work.keys),
        padding_(padding),
        step_key_(work.keys.begin),
        keys_left_(work.keys.end - work.keys.begin),
        one_step_(work.one_step) {}

  // Asks L2 for the first step's slices.
  DEVICE void prefetch() const {
    auto ask = [](int, const Element* source, bool valid) {
      if (valid) gpu::prefetch(source);
    };
    UNROLL for (int i = 0; i < kKeySlices; ++i) keys_.for_each_chunk(i, keys_left_, ask);
    UNROLL for (int i = 0; i < kValueSlices; ++i) values_.for_each_chunk(i, keys_left_, ask);
  }

  template <int kCount = 0>
  DEVICE void start() {
    if constexpr (kCount < kAhead) {
      if constexpr (kCount > 0) land<kCount - 1>();
      request<kCount>(kCount);
      start<kCount + 1>();
    }
  }

  // Waiting for a slice also releases the previous one, whose slot is then refilled.
  template <int kSlice>
  DEVICE StagedKeys wait_for_keys() {
    return wait<StagedKeys, kSlice>();
  }
  template <int kSlice>
  DEVICE StagedValues wait_for_values() {
    return wait<StagedValues, kKeySlices + kSlice>();
  }

 private:
  static constexpr int kSlices = kKeySlices + kValueSlices;

  template <class Slice, int kSlice>
  DEVICE Slice wait() {
    // This changes no value, but shows the compiler that the slot is a constant.
    if (kSlices % NSTAGES == 0) slot_ = kSlice % NSTAGES;
    Slice slice{slot_memory(slot_)};
    if constexpr (kAhead == 0) {
      gpu::sync_block();
      request<kSlice>(slot_);
      land<kSlice>();
      gpu::wait_for_copies<0>();
      padding_.clear<(kSlice < kKeySlices)>(slice, step_key_);
      slice.publish([] {});
    } else {
      land<kSlice + kAhead - 1>();
      gpu::wait_for_copies<kAhead - 1>();
      padding_.clear<(kSlice < kKeySlices)>(slice, step_key_);
      slice.publish([&] { request<kSlice + kAhead>(slot_ == 0 ? kAhead : slot_ - 1); });
    }
    slot_ = slot_ == kAhead ? 0 : slot_ + 1;
    if (kSlice == kSlices - 1) step_key_ += NBATCH_FA;
    return slice;
  }

  DEVICE static char* slot_memory(int slot) {
    return gpu::shared_memory() + kSlotsOffset + slot * kSlotBytes;
  }

  // Starts to copy a slice into `slot`. kCount counts slices from the start of the step in use.
  template <int kCount>
  DEVICE void request(int slot) {
    constexpr int kSlice = kCount % kSlices;
    if (one_step_ ? kCount < kSlices : keys_left_ > 0) {
      if constexpr (kSlice < kKeySlices) {
        copy(keys_, kSlice, slot);
      } else {
        copy(values_, kSlice - kKeySlices, slot);
      }
    }
    gpu::commit_copies();
    if (kSlice == kKeySlices - 1) keys_.next_step();
    if (kSlice == kSlices - 1) values_.next_step(), keys_left_ -= NBATCH_FA;
  }

  template <class Source>
  DEVICE void copy(const Source& stream, int slice, int slot) {
    const typename Source::Slice target{slot_memory(slot)};
    stream.for_each_chunk(slice, keys_left_, [&](int pass, const Element* source, bool valid) {
      if constexpr (kAsyncCopies) {
        gpu::copy_async(target.landing(pass), source, valid);
      } else {
        // The copy goes word by word: clang spills a struct that is only ever copied whole.
        UNROLL for (unsigned& word : held_[pass].at) word = 0;
        if (valid) {
          const Words<4> chunk = *reinterpret_cast<const Words<4>*>(source);
          UNROLL for (int i = 0; i < 4; ++i) held_[pass].at[i] = chunk.at[i];
        }
      }
    });
    held_slot_ = slot;
  }

  // Without asynchronous copies the newest slice waits in registers, so that its reads still
  // overlap a product. This moves it to its slot.
  template <int kCount>
  DEVICE void land() {
    using Slice =
        Staged<NBATCH_FA, (kCount % kSlices < kKeySlices ? kKeyWidth : kValueWidth), true>;
    if (kAsyncCopies || held_slot_ < 0) return;
    const Slice slice{slot_memory(held_slot_)};
    UNROLL for (int pass = 0; pass < Slice::kPasses; ++pass) {
      if (Slice::takes_part(pass)) *slice.landing(pass) = held_[pass];
    }
    held_slot_ = -1;
  }

  Stream<HEAD_DIM, kKeyWidth> keys_;
  Stream<V_HEAD_DIM, kValueWidth> values_;
  const Padding& padding_;
  int step_key_;   // the first key of the step in use
  int keys_left_;  // counted from the first key of the next step to be requested
  bool one_step_;
  int slot_ = 0;  // the slot of the next slice to be used
  int held_slot_ = -1;
  Words<4> held_[greater(StagedKeys::kPasses, StagedValues::kPasses)];
};
