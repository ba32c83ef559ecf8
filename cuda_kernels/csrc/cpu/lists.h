// The list of splats in each tile: a counting sort by tile, and then a sort of each list by depth.
//
// An entry has a splat's depth in its high 32 bits and its Gaussian in the low. All lists share one array, where
// tile t's list runs from tile_starts[t] to tile_starts[t + 1]. Gaussians are taken in runs of kRun, and `cells`,
// (views, runs, tiles), says where each run's entries start in each list, so a task writes to places of its own.
// Splats are (views, padded count, kSplatFloats), and their spans (views, padded count / kLanes).
#pragma once
#include <vector>

#include "kernels.h"

using Entry = uint64_t;

constexpr int pieces(Index length, int piece) { return int((length + piece - 1) / piece); }

// The sizes of all that is listed for views of `count` Gaussians.
struct Layout {
  int views, count, width, height;
  int across = pieces(width, kTile), tiles = across * pieces(height, kTile), runs = pieces(count, kRun);
  Index padded_count = Index(pieces(count, kWidestLanes)) * kWidestLanes;

  Index first_splat(int view) const { return view * padded_count; }
  Index first_cell(int view, int run) const { return (Index(view) * runs + run) * tiles; }

  // Calls visit(first Gaussian, how many) for each group of kLanes in a run.
  template <class Visit>
  SB_INLINE void for_groups(int run, const Visit& visit) const {
    const Index end = std::min<Index>(count, Index(run + 1) * kRun);
    for (Index first = Index(run) * kRun; first < end; first += kLanes) {
      visit(first, int(std::min<Index>(kLanes, end - first)));
    }
  }
};

// The rectangles of tiles under kLanes splats. `first` is kNoTile for a hidden one.
struct Spans {
  static constexpr int kNoTile = INT32_MAX;
  IntLanes first, last, columns;
  IntLanes depth;  // positive floats sort as their bits do

  // Calls visit(tile, a bit for each splat over it) once for each tile that any covers. Splats that are close in
  // memory are mostly close in the image, so a few calls serve all the lanes.
  template <class Visit>
  SB_INLINE void for_tiles(int across, const Visit& visit) const {
    const IntLanes end = last, row_length = columns;
    IntLanes tile = first, left_in_row = row_length;
    for (IntLanes next = least(tile); next[0] != kNoTile; next = least(tile)) {
      const IntLanes wraps = left_in_row == 1;
      const IntLanes onward =
          IntLanes(UnsignedLanes(tile) + UnsignedLanes(wraps ? across + 1 - row_length : IntLanes{} + 1));
      visit(next[0], bits_of(tile == next));
      left_in_row = tile == next ? (wraps ? row_length : left_in_row - 1) : left_in_row;
      tile = tile == next ? (tile == end ? IntLanes{} + kNoTile : onward) : tile;
    }
  }
};

// Turns counts in `cells` into starts, and fills `tile_starts`.
void place_lists(const Layout& layout, Index* cells, Index* tile_starts);

// The sort is stable, so equal depths stay in the order of the Gaussians.
void sort_by_depth(Entry* entries, Index count);

// Calls work(tile) on all threads, longest list first, so that no thread is left with a long one at the end.
void for_tiles_by_length(const Layout& layout, const Index* tile_starts, const std::function<void(int)>& work);

// An entry's moments have a float to spare, which says which Gaussian of its run they belong to.
constexpr int kPlaceInRun = kMomentCount;
static_assert(kPlaceInRun < kSplatFloats);
