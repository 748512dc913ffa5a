// How the kernels are launched at each size: `plan` of tuner/families/mma.py, simt.py and
// splits.py. tests/jobs/test_export_source.py holds the two to the same answers, so change them
// together.
#pragma once

#include <optional>

#include "attention_tuner.h"

namespace attention_tuner::detail {

using Size = long long;

inline constexpr Size kMaxRows = 1 << 30, kMaxGridZ = 65535;
inline constexpr int kMaxIntegers = 16;

inline Size ceil_div(Size size, Size step) { return (size + step - 1) / step; }
inline Size bit_length(Size value) { return value ? 1 + bit_length(value >> 1) : 0; }
inline Size least(Size a, Size b) { return a < b ? a : b; }
inline Size most(Size a, Size b) { return a > b ? a : b; }
inline Size element_bytes(Dtype dtype) { return dtype == Dtype::fp32 ? 4 : 2; }

// Query i sees key j if first <= j - i <= last. An open side is -q_len or kv_len.
struct Band {
  explicit Band(const Problem& p) {
    const Size diagonal = p.align == Align::bottom_right ? p.kv_len - p.q_len : 0;
    const Size right = p.causal ? 0 : p.window_right;
    first = p.window_left < 0 ? -p.q_len : diagonal - least(p.window_left, diagonal + p.q_len);
    last = right < 0 ? p.kv_len : diagonal + least(right, p.kv_len - diagonal);
  }
  Size first, last;
};

// A settled problem and the GPU that will run it, in 64 bits.
struct Sizes {
  Sizes(const Problem& p, const Device& device)
      : batch(p.batch),
        heads(p.heads),
        kv_heads(p.kv_heads),
        q_len(p.q_len),
        kv_len(p.kv_len),
        v_head_dim(p.v_head_dim),
        head_bytes(kv_len * (p.head_dim + v_head_dim) * element_bytes(p.dtype)),
        multiprocessors(device.multiprocessors),
        band(p) {}

  Size batch, heads, kv_heads, q_len, kv_len, v_head_dim;
  Size head_bytes;  // of K and V
  Size multiprocessors;
  Band band;
};

// What the export settled for one config on the GPU that it was tuned on.
struct Fit {
  Size cache_bytes;
  int sm;                           // 0 on AMD
  std::array<int, 8> shared_bytes;  // for blocks of 1, 2, ... steps; the last holds for any more

  Size shared_bytes_for(Size steps) const {
    return shared_bytes[least(steps, shared_bytes.size()) - 1];
  }
};

struct Launch {
  std::string_view entry;
  Size threads, grid[3], shared_bytes, integers[kMaxIntegers];
  bool overlap;
};

struct Plan {
  Launch first;
  std::optional<Launch> merge;
  Size workspace_bytes;
};

// splits.py

struct Splits {
  Size count, keys;
};

inline Splits choose_splits(Size keys, Size step, Size tiles, Size blocks_wanted) {
  const Size steps = most(1, ceil_div(keys, step));
  const Size steps_each = ceil_div(steps, most(1, least(blocks_wanted / tiles, 256)));
  return {ceil_div(steps, steps_each), steps_each * step};
}

inline Plan with_merge(const Launch& first, Size splits, const Sizes& s, const Fit& fit,
                       std::string_view entry) {
  if (splits == 1) return {first, std::nullopt, 0};
  constexpr Size kThreads = 128;
  const Size rows = s.batch * s.heads * s.q_len;
  const Size lanes = least(32, 1 << bit_length(ceil_div(splits, 4) - 1));
  const Size blocks = ceil_div(rows * s.v_head_dim / 4 * lanes, kThreads);
  const Launch merge{entry, kThreads, {blocks, 1, 1}, 0, {splits, lanes}, fit.sm >= 90};
  return {first, merge, 4 * rows * splits * (s.v_head_dim + 2)};
}

inline Size cached_heads(const Sizes& s, const Fit& fit) {
  return most(1, fit.cache_bytes / 2 / s.head_bytes);
}

// mma.py

inline Size most_keys(const Sizes& s, Size tile_q) {
  const Size end = least(s.kv_len, s.q_len + s.band.last);
  const Size window = s.band.last - s.band.first + least(tile_q, s.q_len) + 15;
  return least(end - most(s.band.first, 0) / 16 * 16, window);
}

struct Divisor {
  explicit Divisor(Size value)
      : value(value),
        shift(31 + bit_length(value - 1)),
        multiplier(ceil_div(1LL << shift, value) - (1LL << 32)) {}
  Size value, shift, multiplier;
};

inline Size section_shift(Size heads, Size wanted) {
  Size shift = bit_length(least(wanted, heads)) - 1;
  while ((-heads & ((1LL << shift) - 1)) > heads / 16) --shift;
  return most(shift, bit_length(ceil_div(heads, kMaxGridZ) - 1));
}

inline Plan plan_mma(const Sizes& s, const Choice& config, const Fit& fit) {
  const Size tile_q = config.get("tile_q"), step = config.get("nbatch_fa");
  const Size group = s.heads / s.kv_heads, packed = config.get("pack_heads") ? group : 1;
  const Size block_heads = config.get("block_heads");
  const Size entry_heads = ceil_div(s.heads / packed, block_heads);
  const Size heads = s.batch * entry_heads, tiles = ceil_div(s.q_len * packed, tile_q);
  const Size blocks_wanted = config.get("split_fill") * s.multiprocessors;
  const Splits splits = choose_splits(most_keys(s, tile_q), step, heads * tiles, blocks_wanted);
  const Size section =
      tiles == 1 ? heads : ceil_div(cached_heads(s, fit) * group / packed, block_heads);
  const Size shift = section_shift(heads, section), steps = splits.keys / step;
  const Divisor h(entry_heads), g(group);
  const bool one_step = config.get("one_step") && steps * splits.count == 1;
  const Size share = config.get("prefetch_percent");
  const Size early_percent = share ? most(100, config.get("occupancy") * share) : 0;
  const Launch launch{one_step ? "tuner_mma_forward_in_one_step" : "tuner_mma_forward",
                      config.get("nthreads"),
                      {tiles << shift, splits.count, ceil_div(heads, 1LL << shift)},
                      fit.shared_bytes_for(steps),
                      {h.value, h.multiplier, h.shift, g.value, g.multiplier, g.shift, shift,
                       splits.keys, early_percent * s.multiprocessors / 100},
                      fit.sm >= 90};
  return with_merge(launch, splits.count, s, fit, "tuner_mma_merge");
}

// simt.py

inline Plan plan_simt(const Sizes& s, const Choice& config, const Fit& fit) {
  const Size tile_q = config.get("tile_q"), kv_heads = s.batch * s.kv_heads;
  const Size tiles = kv_heads * ceil_div(s.q_len * s.heads / s.kv_heads, tile_q);
  const Size keys =
      std::min({s.kv_len, s.q_len + s.band.last, tile_q + s.band.last - s.band.first});
  const Size blocks_wanted = config.get("split_fill") * s.multiprocessors;
  const Size splits = choose_splits(keys, config.get("nbatch_fa"), tiles, blocks_wanted).count;
  const Launch launch{"tuner_simt_forward",
                      config.get("nthreads"),
                      {tiles * splits, 1, 1},
                      fit.shared_bytes.back(),
                      {splits, least(kv_heads, cached_heads(s, fit))},
                      false};
  return with_merge(launch, splits, s, fit, "tuner_simt_merge");
}

}  // namespace attention_tuner::detail
