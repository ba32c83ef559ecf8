// Lists the tiles that each splat touches, with the splats taken in order of depth. A stable sort of the
// list by tile then leaves every tile's splats front to back.
#include "../common/splat.h"
#include "launch.cuh"

// With `writing` 0, sets ends[rank] to the number of tiles. With 1, `ends` holds their running total and the
// entries are written. One kernel does both, so that both passes round alike and agree on every tile.
SB_KERNEL list_tiles(int count, const float* splats, const Index* by_depth, int gaussian_count, int width,
                     int height, int writing, Index* ends, int* entry_tiles, int* entry_splats) {
  const Index rank = thread_number();
  if (rank >= count) return;
  const Index number = by_depth[rank];
  const float* splat = splats + number * kSplatFloats;
  Index next = writing && rank > 0 ? ends[rank - 1] : 0;
  if (splat[kReach] > 0.0f) {
    const int across = (width + kTile - 1) / kTile, down = (height + kTile - 1) / kTile;
    const int view = int(number / gaussian_count);
    const TileRange range = tiles_under<kTile>(splat, width, height);
    for (int y = range.top; y <= range.bottom; ++y) {
      for (int x = range.left; x <= range.right; ++x) {
        const float left = float(x * kTile), top = float(y * kTile);
        if (!touches(splat, left, top, left + (kTile - 1), top + (kTile - 1))) continue;
        if (writing) entry_tiles[next] = (view * down + y) * across + x, entry_splats[next] = int(number);
        ++next;
      }
    }
  }
  if (!writing) ends[rank] = next;
}
