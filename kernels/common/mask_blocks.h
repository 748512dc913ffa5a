// A summary of a mask, with which a kernel skips hidden blocks and runs plain ones unmasked.
//
// The rows of each batch entry and head that the mask has are cut into strips of 32, and a strip
// into cells of 16 keys. A cell has two bits, and bit c of word w is the cell from key 512w + 16c.
//
//   visible  an element may matter. If it is clear, the cell's keys can be left out for its rows.
//   changes  an element may be other than true or 0. If it is clear, the mask need not be read.
//
// Either may be set needlessly. Both are clear in a cell that lies outside the band or past the
// last key, and neither speaks for elements outside the band, which a kernel still applies itself.
//
// A bias hides with -inf. It also hides with its type's lowest float, but only in a row that has a
// far higher one, since a row with nothing else attends to all its keys. A strip with such a row is
// visible throughout.
//
// A family declares MASK_BLOCKS_ENTRY(name), launches it as tuner/families/mask_blocks.py says, and
// reads a MaskBlocks after gpu::wait_for_previous_kernel.
#pragma once

#include "common/mask_bits.h"

constexpr int kStripRows = 32, kWordCells = 32, kWordKeys = kWordCells * kCellKeys;

struct alignas(8) MaskWords {
  unsigned visible, changes;

  DEVICE void add(MaskWords other) {
    visible |= other.visible;
    changes |= other.changes;
  }
};

// The summary of one batch entry and head. `offset` is its place in the workspace, in 16 bytes.
class MaskBlocks {
 public:
  DEVICE MaskBlocks(const AttentionArgs& args, int offset, int batch, int head)
      : strips_(strip_count(args)), words_(word_count(args)) {
    first_ = static_cast<MaskWords*>(args.workspace) + 2LL * offset +
             1LL * mask_plane(args, batch, head) * strips_ * words_;
  }

  DEVICE static int strip_count(const AttentionArgs& args) {
    return ceil_div(args.q_len, kStripRows);
  }
  DEVICE static int word_count(const AttentionArgs& args) {
    return ceil_div(args.kv_len, kWordKeys);
  }

  // Word number `word` of all the strips that hold any of `rows`. Rows and words that do not exist
  // add nothing, so each lane of a warp can ask for the word of its own number.
  DEVICE MaskWords words(RowRange rows, int word) const {
    MaskWords all{0, 0};
    if (unsigned(word) >= unsigned(words_) || rows.empty() || rows.end <= 0) return all;
    const int end = lesser(ceil_div(rows.end, kStripRows), strips_);
    // Four strips at a time, so that their loads are in flight together. The last may be repeated.
    NO_UNROLL for (int first = greater(rows.begin, 0) / kStripRows; first < end; first += 4) {
      UNROLL for (int i = 0; i < 4; ++i) all.add(words_of(lesser(first + i, end - 1))[word]);
    }
    return all;
  }

  DEVICE MaskWords* words_of(int strip) const { return first_ + 1LL * strip * words_; }

  // The bits of word number `word` whose cells hold any of `keys`.
  DEVICE static unsigned cells_of(KeyRange keys, int word) {
    const int start = word * kWordKeys;
    const KeyRange own = keys.within({start, start + kWordKeys});
    if (own.empty()) return 0;
    return (2u << unsigned(own.end - 1 - start) / kCellKeys) -
           (1u << unsigned(own.begin - start) / kCellKeys);
  }

 private:
  int strips_, words_;
  MaskWords* first_;
};

// A block summarises one strip. Each of its `teams` of 32 threads reads the cells of one word, one
// a thread, and `parts` adjacent teams share that word's rows. The summary follows the `Bits`.
template <class Bits>
class StripSummary {
 public:
  DEVICE StripSummary(const AttentionArgs& args, int offset, int batch, int head, int strip)
      : args_(args),
        sequence_(Sequence::dense(args, batch)),
        bits_(args, offset, batch, head),
        blocks_(args, Bits::end(args, offset), batch, head),
        head_(head),
        strip_(strip),
        rows_{strip * kStripRows, lesser((strip + 1) * kStripRows, args.q_len)} {}

  DEVICE void write(int teams, int parts) const {
    Findings* shared = reinterpret_cast<Findings*>(gpu::shared_memory());
    const int thread = gpu::thread_index(), team = thread / kWordCells;
    const int words = MaskBlocks::word_count(args_), at_once = teams / parts;
    unsigned low_rows = 0, proper_rows = 0;
    NO_UNROLL for (int first = 0; first < words; first += at_once) {
      const Findings ours = read_word(first + team / parts, team % parts, parts);
      if (first > 0) gpu::sync_shared();
      if (thread % kWordCells == 0) shared[team] = ours;
      gpu::sync_shared();
      if (thread >= lesser(at_once, words - first)) continue;
      MaskWords word{0, 0};
      NO_UNROLL for (int part = 0; part < parts; ++part) {
        const Findings theirs = shared[thread * parts + part];
        word.add(theirs.cells);
        low_rows |= theirs.low_rows;
        proper_rows |= theirs.proper_rows;
      }
      store(first + thread, word);
    }
    if (MASK == MASK_BOOL || thread >= kWarpSize) return;
    if ((team_or(low_rows) & ~team_or(proper_rows)) && thread < at_once) {
      const KeyRange keys = sequence_.keys_seen_by_any(rows_.begin, rows_.end - 1);
      NO_UNROLL for (int word = thread; word < words; word += at_once) {
        store(word, {MaskBlocks::cells_of(keys, word), MaskBlocks::cells_of(keys, word)});
      }
    }
  }

 private:
  struct alignas(16) Findings {
    MaskWords cells;
    unsigned low_rows, proper_rows;
  };

  DEVICE Findings read_word(int word, int part, int parts) const {
    const int lane = gpu::thread_index() % kWordCells, part_rows = kStripRows / parts;
    const MaskCell cell(args_, sequence_, head_, word * kWordKeys + lane * kCellKeys);
    const RowRange rows = cell.rows().within(rows_);
    const int first_row = rows_.begin + part * part_rows;

    // One row settles both bits of almost every cell of a dense bias. Where the lowest float
    // appears, the rows must also be shown to be proper, so one such cell is read whole anyway.
    // A copy needs every row, and so begins with the second round.
    CellFindings found;
    RowRange next = rows.within(Bits::kIsKept ? RowRange{first_row, first_row + part_rows}
                                              : RowRange{rows.begin, rows.begin + 1});
    NO_UNROLL for (int round = Bits::kIsKept; round < 2; ++round) {
      cell.read(next, found, bits_);
      if (round == 1) break;
      bool settled = found.visible && found.changes && !found.low_rows;
      if (MASK != MASK_BOOL && gpu::warp_any(found.low_rows != 0)) {
        const unsigned earlier = team_or(unsigned(settled) << lane) & ((1u << lane) - 1);
        settled = settled && earlier != 0;
      }
      next = rows.within({first_row, settled ? first_row : first_row + part_rows});
    }
    const MaskWords cells{team_or(unsigned(found.visible) << lane),
                          team_or(unsigned(found.changes) << lane)};
    if (MASK == MASK_BOOL) return {cells, 0, 0};
    return {cells, team_or(found.low_rows), team_or(found.proper_rows)};
  }

  DEVICE void store(int word, MaskWords cells) const { blocks_.words_of(strip_)[word] = cells; }

  DEVICE static unsigned team_or(unsigned bits) {
    UNROLL for (int distance = 1; distance < kWordCells; distance *= 2) {
      bits |= gpu::shuffle_xor(int(bits), distance);
    }
    return bits;
  }

  const AttentionArgs& args_;
  const Sequence sequence_;
  const Bits bits_;
  const MaskBlocks blocks_;
  const int head_, strip_;
  const RowRange rows_;
};

template <class Bits = NoMaskBits>
DEVICE void summarise_mask(const AttentionArgs& args, int offset, int teams, int parts) {
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  const unsigned strips = MaskBlocks::strip_count(args), heads = mask_heads(args);
  const unsigned plane = gpu::block_x() / strips, batch = plane / heads;
  // An expanded mask has fewer planes than its shape, which is all that the grid goes by.
  if (batch >= unsigned(args.mask_strides.batch ? args.batch : 1)) return;
  StripSummary<Bits>(args, offset, batch, plane % heads, gpu::block_x() % strips)
      .write(teams, parts);
}

#define MASK_BLOCKS_ENTRY(name)                                                      \
  KERNEL(1024, 1) name(const AttentionArgs args, int offset, int teams, int parts) { \
    if constexpr (MASK != MASK_NONE) summarise_mask(args, offset, teams, parts);     \
  }
