// Projection, with one thread for each Gaussian, and the lists of the tiles (tiles.cuh).
//
// It runs twice: to count each tile's entries, and to write them. Projecting again is cheaper than storing
// and fetching every splat, and one kernel does both passes, so that they round alike and agree on every tile.
#include "../common/illumination.h"
#include "../common/project.h"
#include "staging.cuh"
#include "tiles.cuh"

struct Listing {
  bool writing;
  int first_number;  // Gaussians are numbered after those of the static layer
  const Index* ends;
  int* lengths;
  Entry* entries;
  Footprint* footprints;
};

SB_INLINE int running_total(int value) {
  SB_UNROLL for (int gap = 1; gap < kWarp; gap *= 2) {
    const int earlier = __shfl_sync(kAllLanes, value, lane_number() - gap);
    value += lane_number() >= gap ? earlier : 0;
  }
  return value;
}

// The first lane whose running total is above `item`.
SB_INLINE int owner_of(int item, int total) {
  int owner = 0;
  SB_UNROLL for (int gap = kWarp / 2; gap > 0; gap /= 2) {
    owner += __shfl_sync(kAllLanes, total, owner + gap - 1) <= item ? gap : 0;
  }
  return owner;
}

// A bit for each patch of the tile at (x, y) that the splat of the lane `owner` touches.
SB_INLINE unsigned patches_touched(const float* own_splat, int owner, int x, int y) {
  constexpr SplatField kNeeded[] = {kReach, kU, kV, kConicUU, kConicUV, kConicVV};
  float splat[kSplatFloats];
  SB_UNROLL for (int k = 0; k < 6; ++k) splat[kNeeded[k]] = __shfl_sync(kAllLanes, own_splat[kNeeded[k]], owner);
  splat[kU] -= float(x * kTile), splat[kV] -= float(y * kTile);
  unsigned patches = 0;
  SB_UNROLL for (int patch = 0; patch < kWarps; ++patch) {
    const float left = float(patch % kPatchesAcross * kPatchWidth), top = float(patch / kPatchesAcross * kPatchHeight);
    patches |= unsigned(touches(splat, left, top, left + (kPatchWidth - 1), top + (kPatchHeight - 1))) << patch;
  }
  return patches;
}

// Shares the tiles under the warp's splats evenly among its lanes, so that a large splat does not stall the warp.
// Lanes that meet in a tile reserve their places with one atomic.
SB_INLINE void list_tiles(const float* splat, bool visible, int first_gaussian, int view, const ProjectionInput& in,
                          const Listing& out) {
  const TileRange range = tiles_under<kTile>(splat, in.width, in.height);
  const int own_columns = at_least(range.right - range.left + 1, 0);
  const int own_tiles = visible ? own_columns * at_least(range.bottom - range.top + 1, 0) : 0;
  const int total = running_total(own_tiles), items = __shfl_sync(kAllLanes, total, kWarp - 1);
  const int across = pieces(in.width, kTile), down = pieces(in.height, kTile);
  for (int first = 0; first < items; first += kWarp) {
    const int item = at_most(first + lane_number(), items - 1), owner = owner_of(item, total);
    const unsigned place = item - __shfl_sync(kAllLanes, total - own_tiles, owner);
    const unsigned columns = __shfl_sync(kAllLanes, own_columns, owner);
    const int x = __shfl_sync(kAllLanes, range.left, owner) + place % columns;
    const int y = __shfl_sync(kAllLanes, range.top, owner) + place / columns;
    const unsigned patches = out.writing ? patches_touched(splat, owner, x, y) : 1;
    const int tile = first + lane_number() < items && patches ? (view * down + y) * across + x : -1;
    const unsigned peers = __match_any_sync(kAllLanes, tile);
    int taken = 0;
    if (tile >= 0 && rank_among(peers) == 0) taken = atomicAdd(out.lengths + tile, __popc(peers));
    if (!out.writing) continue;
    const Index end = tile >= 0 ? out.ends[tile] : 0;
    const float depth = __shfl_sync(kAllLanes, splat[kDepth], owner);
    taken = __shfl_sync(kAllLanes, taken, __ffs(peers) - 1) + rank_among(peers);
    if (tile >= 0) out.entries[end - 1 - taken] = entry_of(depth, out.first_number + first_gaussian + owner, patches);
  }
}

// The views are divided into `groups`, and a block takes kThreads Gaussians through the views of one group.
SB_KERNEL_FOR(3) project(SB_PROJECTION_PARAMETERS, SB_RELIGHTING_PARAMETERS, int groups, int first_number, int writing,
                         const Index* ends, int* lengths, Entry* entries, Footprint* footprints) {
  __shared__ Staging staging;
  const ProjectionInput in = SB_PROJECTION_INPUT;
  const Listing out{writing != 0, first_number, ends, lengths, entries, footprints};
  const int gaussian = blockIdx.x / groups * kThreads + threadIdx.x, first_gaussian = gaussian - lane_number();
  if (first_gaussian >= count) return;
  const StagedRow row{{at_most(gaussian, count - 1)}};
  const Shape<float> shape = load_shape(row, in.gaussians);
  GaussianArrays<const float> staged = in.gaussians;
  float* const rest = staging.mine();
  staged.sh_rest = rest;
  bool fetched = false;
  for (int view = blockIdx.x % groups; view < view_count; view += groups) {
    const Placed<float> placed = place(row, shape, in, view);
    float splat[kSplatFloats];
    outline(placed, shape.opacity, in, view, splat);
    const bool visible = gaussian < count && splat[kReach] > 0.0f;
    if (!__any_sync(kAllLanes, visible)) continue;
    if (writing) {
      float gain = 1.0f;
      if (relights && visible && bodies[gaussian] > 0) {
        float surface[4];
        OneRow{gaussian}.load_row(surfaces, surface);
        gain = SB_RELIGHTING.gain(surface, placed.camera_from_body, camera_from_body + Index(view) * body_count * 12);
      }
      with_rest_count(rest_count, [&](auto rests) {
        constexpr int kRest = decltype(rests)::value;
        if (!fetched) for_staged<3 * kRest>(first_gaussian, count, [&](Index from, int to) { rest[to] = sh_rest[from]; });
        if (visible) footprints[Index(view) * count + gaussian] = Footprint::of(splat, shade<kRest>(row, placed, staged) * gain);
      });
      fetched = true;
    }
    list_tiles(splat, visible, first_gaussian, view, in, out);
  }
}
