// Streams K and V through a ring of slots in shared memory. A step's slices come in order, K's and
// then V's, and while one is in use the next NSTAGES - 1 are on their way.
//
// Without asynchronous copies the newest of those wait in registers, so that their reads still
// overlap a product. On AMD's cards, which have many registers and little shared memory, they all
// do, and two slots serve any depth.
#pragma once

#include "mma/padding.h"
#include "mma/pages.h"
#include "mma/steps.h"

// The addresses from which one thread copies K or V, whose rows have kDim elements.
template <int kDim, int kWidth>
class Stream {
 public:
  using Slice = Staged<NBATCH_FA, kWidth, true>;

  DEVICE Stream(Rows<const KeyElement> rows, KeyRange keys)
      : next_(rows[{0, PAGED_KEYS ? 0 : unsigned(keys.begin + Slice::first_row())}] +
              Slice::column()),
        row_bytes_(PAGED_KEYS ? 0 : rows.row_bytes) {}

  // Calls visit(pass, source, valid) for the thread's chunks of a slice of this step. What lies
  // past the keys or the head is not valid, and must become zero: a weight of 0 would not hide a
  // NaN. With pages, `places` says where each of the step's keys lies.
  template <class Visit>
  DEVICE void for_each_chunk(int slice, int keys_left, const long long* places, Visit visit) const {
    const bool in_head = (slice + 1) * kWidth <= kDim || slice * kWidth + Slice::column() < kDim;
    const int rows_left = in_head ? keys_left - Slice::first_row() : 0;
    const KeyElement* row = next_ + slice * kWidth;
    long long place[kPlacesAtOnce] = {};
    UNROLL for (int pass = 0; pass < Slice::kPasses; ++pass) {
      if (PAGED_KEYS && pass % kPlacesAtOnce == 0) read_places(place, places, pass);
      const KeyElement* source = Source::moved(row, place[pass % kPlacesAtOnce]);
      if (on_amd()) {  // where a branch around a read costs more than the read (see load_or_zeros)
        visit(pass, source, Slice::takes_part(pass) && pass * Slice::kPassRows < rows_left);
      } else if (Slice::takes_part(pass)) {
        visit(pass, source, pass * Slice::kPassRows < rows_left);
      }
      row = Source::moved(row, Slice::kPassRows * row_bytes_);
    }
  }

  DEVICE void advance(int keys) {
    if (!PAGED_KEYS) next_ = Source::moved(next_, gpu::opaque(keys * row_bytes_));
  }

 private:
  using Source = Rows<const KeyElement>;

  // The compiler moves no read of shared memory past a copy, so each would be waited for in turn.
  static constexpr int kPlacesAtOnce = 8;
  DEVICE static void read_places(long long* place, const long long* places, int first_pass) {
    UNROLL for (int pass = first_pass; pass < first_pass + kPlacesAtOnce; ++pass) {
      if (pass < Slice::kPasses)
        place[pass - first_pass] = places[Slice::takes_part(pass) ? Slice::row(pass) : 0];
    }
  }

  const KeyElement* next_;
  long long row_bytes_;
};

CONSTEXPR int slices_ahead() {
  if (!on_amd() || NSTAGES == 1) return NSTAGES - 1;
  // A single step begins with no slice in use, so registers can take one more.
  return lesser(NSTAGES - 1 + ONE_STEP, kSlices);
}
CONSTEXPR int slices_in_registers() { return on_amd() ? slices_ahead() : 1; }
CONSTEXPR int slots() { return on_amd() ? lesser(NSTAGES, 2) : NSTAGES; }

class Pipeline {
 public:
  static constexpr int kAhead = slices_ahead();

  DEVICE Pipeline(const AttentionArgs& args, const Work& work, const Padding& padding,
                  const Steps& steps)
      : keys_(work.key_rows(args, args.key, args.key_strides, StagedKeys::head()), work.keys),
        values_(work.key_rows(args, args.value, args.value_strides, StagedValues::head()),
                work.keys),
        pages_(args, work),
        padding_(padding),
        steps_(steps),
        end_key_(work.keys.end),
        keys_left_(work.keys.end - work.keys.begin),
        one_step_(work.one_step) {}

  // Asks L2 for the first step's slices.
  DEVICE void prefetch() const {
    auto ask = [](int, const KeyElement* source, bool valid) {
      if (valid) gpu::prefetch(source);
    };
    UNROLL for (int i = 0; i < kSlices; ++i) {
      i < kKeySlices ? keys_.for_each_chunk(i, keys_left_, nullptr, ask)
                     : values_.for_each_chunk(i - kKeySlices, keys_left_, nullptr, ask);
    }
  }

  template <int kCount = 0>
  DEVICE void start() {
    if constexpr (PAGED_KEYS && kCount == 0) pages_.start();
    if constexpr (kCount < kAhead) {
      if constexpr (kCount >= slices_in_registers()) land<kCount - slices_in_registers()>();
      if constexpr (PAGED_KEYS && kCount % kSlices == 0) gpu::sync_shared();
      request<kCount>(kCount);
      start<kCount + 1>();
    }
  }

  DEVICE void begin_step(int key) { step_key_ = key; }

  // Waiting for a slice also releases the previous one, whose slot is then refilled.
  template <int kSlice>
  DEVICE StagedKeys wait_for_keys() {
    return keys_in_use_ = wait<StagedKeys, kSlice>();
  }
  template <int kSlice>
  DEVICE auto wait_for_values() {
    if constexpr (kValuesInKeys) {
      return keys_in_use_;
    } else {
      return wait<StagedValues, kKeySlices + kSlice>();
    }
  }

 private:
  template <class Slice, int kSlice>
  DEVICE Slice wait() {
    // This changes no value, but shows the compiler that the slot is a constant.
    if (kSlices % slots() == 0) slot_ = kSlice % slots();
    Slice slice{slot_memory(slot_)};
    if constexpr (kAhead == 0) {
      gpu::sync_shared();
      request<kSlice>(slot_);
      land<kSlice>();
      gpu::wait_for_copies<0>();
      padding_.clear<(kSlice < kKeySlices)>(slice, step_key_);
      slice.publish([] {});
    } else {
      land<kSlice + kAhead - slices_in_registers()>();
      gpu::wait_for_copies<kAhead - 1>();
      padding_.clear<(kSlice < kKeySlices)>(slice, step_key_);
      slice.publish([&] { request<kSlice + kAhead>(slot_ == 0 ? slots() - 1 : slot_ - 1); });
    }
    slot_ = slot_ == slots() - 1 ? 0 : slot_ + 1;
    return slice;
  }

  DEVICE static char* slot_memory(int slot) {
    return tile_memory() + kSlotsOffset + slot * kSlotBytes;
  }

  // Starts to copy a slice into `slot`. kCount counts slices from the start of the step in use.
  template <int kCount>
  DEVICE void request(int slot) {
    constexpr int kSlice = kCount % kSlices;
    // AMD's cards go on after the last key, and read zeros.
    if (one_step_ ? kCount < kSlices : on_amd() || keys_left_ > 0) {
      if constexpr (kSlice < kKeySlices) {
        copy(keys_, kSlice, pages_.key_places(), slot, held<kSlice>());
      } else {
        copy(values_, kSlice - kKeySlices, pages_.value_places(), slot, held<kSlice>());
      }
    }
    gpu::commit_copies();
    if (!steps_.skips() && kSlice == kKeySlices - 1) keys_.advance(NBATCH_FA);
    if (kSlice == kSlices - 1) finish_step();
  }

  DEVICE void finish_step() {
    const int key = end_key_ - keys_left_;
    const int distance =
        steps_.skips() ? gpu::uniform(steps_.from(key + NBATCH_FA) - key) : NBATCH_FA;
    if (steps_.skips()) keys_.advance(distance);
    values_.advance(distance);
    keys_left_ -= distance;
    if (PAGED_KEYS) pages_.next_step();
  }

  template <class Source>
  DEVICE void copy(const Source& stream, int slice, const long long* places, int slot,
                   Words<4>* chunks) {
    const typename Source::Slice target{slot_memory(slot)};
    stream.for_each_chunk(slice, keys_left_, places,
                          [&](int pass, const KeyElement* source, bool valid) {
                            if constexpr (kAsyncCopies && FP8_KEYS != FP8_NONE) {
                              gpu::stream_async(target.landing(pass), source, valid);
                            } else if constexpr (kAsyncCopies) {
                              gpu::copy_async(target.landing(pass), source, valid);
                            } else {
                              gpu::load_or_zeros(chunks[pass], source, valid);
                            }
                          });
    held_slot_ = slot;
  }

  // Moves a slice from registers to its slot. On AMD's cards it is the one about to be used.
  template <int kCount>
  DEVICE void land() {
    using Slice =
        Staged<NBATCH_FA, (kCount % kSlices < kKeySlices ? kKeyWidth : kValueWidth), true>;
    if (kAsyncCopies || (!on_amd() && held_slot_ < 0)) return;
    const Slice slice{slot_memory(on_amd() ? slot_ : held_slot_)};
    UNROLL for (int pass = 0; pass < Slice::kPasses; ++pass) {
      if (Slice::takes_part(pass)) slice.store(pass, held<kCount>()[pass]);
    }
    held_slot_ = -1;
  }

  // Each slice of a step has a variable of its own, but occupies registers only on its way.
  template <int kCount>
  DEVICE Words<4>* held() {
    return held_[on_amd() ? kCount % kSlices : 0];
  }

  Stream<HEAD_DIM, kKeyWidth> keys_;
  Stream<V_HEAD_DIM, kValueWidth> values_;
  Pages pages_;
  StagedKeys keys_in_use_;
  const Padding& padding_;
  Steps steps_;  // runs ahead of the main loop's
  int end_key_;
  int step_key_;   // the first key of the step in use
  int keys_left_;  // counted from the first key of the next step to be requested
  bool one_step_;
  int slot_ = 0;  // the slot of the next slice to be used
  int held_slot_ = -1;
  Words<4> held_[kSlices][greater(StagedKeys::kPasses, StagedValues::kPasses)];
};
