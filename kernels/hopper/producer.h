// The producer warpgroup: one warp schedules, and one each loads queries, keys and values. With an
// FP8 cache one warp loads both keys and values, which frees another to convert them.
#pragma once

#include "hopper/converter.h"
#include "hopper/halved_blocks.h"
#include "hopper/query_loader.h"
#include "hopper/scheduler.h"

struct TensorMaps {
  const sm90a::TensorMap &query, &key, &value, &output;
};

// The warp that loads the keys tells the scheduler when it is time to find the next tile.
DEVICE void announce_progress(const Block& block) {
  constexpr int kNotice = greater(256 / kKeys, 2);
  const bool is_time = block.remaining == lesser(block.tile.blocks - 1, kNotice);
  if (kQueuesTiles && is_time && lane_index() == 0) shared().nearly_loaded.arrive();
}

DEVICE void load_keys(const AttentionArgs& args, const Settings& settings,
                      const sm90a::TensorMap& map) {
  auto& ring = shared().key_ring;
  ring.drain(for_each_block([&](const Block& block) {
    announce_progress(block);
    const BlockSource source(args, settings, block);
    source.load(shared().keys[ring.stage(block.turn)], map, ring.claim(block.turn));
  }));
}

#if !FP8_KEYS
// A padded block lands behind a barrier of its own, and the whole warp clears those rows before the
// consumers see it.
DEVICE void load_values(const AttentionArgs& args, const Settings& settings,
                        const sm90a::TensorMap& map) {
  auto& ring = value_ring();
  unsigned parities = 0;  // a bit for each stage
  ring.drain(for_each_block([&](const Block& block) {
    if (LATENT_VALUES) announce_progress(block);
    const BlockSource source(args, settings, block);
    const int stage = ring.stage(block.turn);
    const bool padded = source.is_padded();
    sm90a::Barrier& full = ring.claim(block.turn);
    sm90a::Barrier& landed = padded ? shared().padded_values[stage] : full;
    source.load(value_buffer(block.turn), map, landed);
    if (!padded) return;
    landed.wait(parities >> stage & 1);
    parities ^= 1 << stage;
    clear_padding(value_buffer(block.turn), {0, kKeys}, block.key, block.tile.head_keys);
    full.arrive_as_warp();
  }));
}
#endif

template <class Keys, class Values, class Ring>
DEVICE void load_both(const AttentionArgs& args, const Settings& settings, const TensorMaps& maps,
                      Keys* keys, Ring& key_ring, Values* values, Ring& value_ring) {
  const unsigned turns = for_each_block([&](const Block& block) {
    announce_progress(block);
    const BlockSource source(args, settings, block);
    source.load(keys[Ring::stage(block.turn)], maps.key, key_ring.claim(block.turn));
    source.load(values[Ring::stage(block.turn)], maps.value, value_ring.claim(block.turn));
  });
  key_ring.drain(turns);
  value_ring.drain(turns);
}

template <class Panels, class Ring>
DEVICE void load_halved(const AttentionArgs& args, const HalvedBlocks<Panels>& halved,
                        Panels* buffers, Ring& ring) {
  for_each_block([&](const Block& block) {
    const char* parts = halved.parts(block_number(args, block.tile, block.key));
    sm90a::Barrier& landed = ring.claim(block.turn);
    if (lane_index() != 0) return;
    landed.arrive_expecting(sizeof(Panels));
    sm90a::load_bytes(buffers + ring.stage(block.turn), parts, sizeof(Panels), landed);
  });
}

// The warps beside the consumers that follow the tiles.
constexpr int kFollowingWarps = 2 + (FP8_KEYS ? kConverterWarps : !LATENT_VALUES);

DEVICE void produce(const AttentionArgs& args, const Settings& settings, const TensorMaps& maps) {
  const int warp = uniform(warp_index());
  if (warp == 0) return load_queries(args, maps.query);
  if (warp == 3) return schedule_tiles(args, settings);
#if FP8_KEYS
  Shared& s = shared();
  if (warp == 2) return CONVERTERS ? void() : convert_blocks(0);
#if FP8_QUERY
  load_both(args, settings, maps, s.keys, s.key_ring, s.stored_values, s.stored_value_ring);
#else
  load_both(args, settings, maps, s.stored_keys, s.stored_key_ring, s.stored_values,
            s.stored_value_ring);
#endif
#elif DTYPE == DTYPE_FP32
  if (warp == 2) return load_halved(args, halved_values(args), shared().values, value_ring());
  load_halved(args, halved_keys(args), shared().keys, shared().key_ring);
#else
  if (warp == 2) return load_values(args, settings, LATENT_VALUES ? maps.key : maps.value);
  if (!LATENT_VALUES) load_keys(args, settings, maps.key);
#endif
}
