// Runs Hopper's dense schedule on the host, and prints each tile's cluster, head and row tile.
// The declarations stand in for the headers that only a GPU's compiler can read.
#include <cstdio>
#include <cstdlib>

#define DEVICE inline
constexpr bool PACK_HEADS = false, SPLITS_LAST = false, SKIP_BLOCKS = false;
constexpr int CLUSTER = 1, kParts = 1, kTileRows = 1;

struct AttentionArgs {
  unsigned batch, heads, q_len;
  void* workspace;
};
struct Settings {
  unsigned section_heads, whole_tiles, splits;
  struct {
    unsigned value;
  } group;
};
struct Range {};
struct Partial {};
struct Tile {
  unsigned batch, head, first_row, split, splits, first_partial;
  void place(const AttentionArgs&, const Settings&, unsigned unit, unsigned row_tile) {
    head = unit, first_row = row_tile;
  }
  Range even_part() const;
};
struct HalvedValues {
  void* end() const;
};
namespace sm90a {
struct Counter {};
}  // namespace sm90a
namespace gpu {
unsigned blocks, block;
unsigned grid_x() { return blocks; }
unsigned block_x() { return block; }
}  // namespace gpu

HalvedValues halved_values(const AttentionArgs&);
unsigned take_for_warp(sm90a::Counter&);
unsigned head_units(const AttentionArgs& args) { return args.heads; }
unsigned lesser(unsigned a, unsigned b) { return a < b ? a : b; }
unsigned ceil_div(unsigned a, unsigned b) { return (a + b - 1) / b; }

#include "hopper/dense_schedule.h"

int main(int, char** words) {
  const auto number = [&](int position) { return unsigned(std::atoi(words[position])); };
  const Settings settings{number(1)};
  const AttentionArgs args{1, number(2), number(3)};
  const DenseSchedule schedule(args, settings);
  for (gpu::blocks = number(4); gpu::block < gpu::blocks; ++gpu::block) {
    Tile tile;
    for (unsigned round = 0; schedule.place(round, tile); ++round)
      std::printf("%u %u %u\n", gpu::block, tile.head, tile.first_row);
  }
}
