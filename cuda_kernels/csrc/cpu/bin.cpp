// A counting sort of splats into tiles. Counts and starts are (views, tiles, runs of kBinGrain Gaussians),
// so each task writes to places of its own, and a tile's entries come out in the order of the Gaussians.
#include <vector>

#include "kernels.h"

namespace {

struct Binning {
  const float* splats;
  int count, width, height;
  int tiles_across = (width + kTile - 1) / kTile, tiles = tiles_across * ((height + kTile - 1) / kTile);
  int runs = (count + kBinGrain - 1) / kBinGrain;

  Index cell(int task, int tile) const { return (Index(task / runs) * tiles + tile) * runs + task % runs; }

  template <class Visit>
  void for_entries(int task, const Visit& visit) const {
    const int begin = task % runs * kBinGrain, end = std::min(count, begin + kBinGrain);
    for (int gaussian = begin; gaussian < end; ++gaussian) {
      const float* splat = splats + (Index(task / runs) * count + gaussian) * kSplatFloats;
      if (!(splat[kReach] > 0.0f)) continue;
      uint32_t depth_bits;  // positive floats sort as their bits do
      std::memcpy(&depth_bits, splat + kDepth, sizeof depth_bits);
      const TileRange range = tiles_under<kTile>(splat, width, height);
      for (int y = range.top; y <= range.bottom; ++y) {
        for (int x = range.left; x <= range.right; ++x) visit(y * tiles_across + x, uint64_t(depth_bits) << 32 | gaussian);
      }
    }
  }
};

}  // namespace

void count_entries(SB_SPLAT_PARAMETERS, Index* counts) {
  const Binning binning{splats, count, width, height};
  parallel_for(view_count * binning.runs, [&](int task) {
    std::vector<int> found(binning.tiles);
    binning.for_entries(task, [&](int tile, uint64_t) { ++found[tile]; });
    for (int tile = 0; tile < binning.tiles; ++tile) counts[binning.cell(task, tile)] = found[tile];
  });
}

void write_entries(SB_SPLAT_PARAMETERS, const Index* starts, uint64_t* entries) {
  const Binning binning{splats, count, width, height};
  parallel_for(view_count * binning.runs, [&](int task) {
    std::vector<Index> next(binning.tiles);
    for (int tile = 0; tile < binning.tiles; ++tile) next[tile] = starts[binning.cell(task, tile)];
    binning.for_entries(task, [&](int tile, uint64_t entry) { entries[next[tile]++] = entry; });
  });
}
