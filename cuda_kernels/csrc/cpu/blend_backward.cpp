// The backward pass of blending, one task for each tile. It runs front to back, over the patches in each entry's mask.
//
// Each entry that was drawn leaves kSplatFloats moments. They go to the cell of its Gaussian's run (lists.h),
// where the task of that run in project_backward.cpp finds them. `cell_ends` says how far each cell was filled.
#include "batch.h"

namespace {

struct PixelGradients {
  Lanes transmittance;
  Lanes behind;  // the gradients times the outputs, less the share of the splats passed so far
  Lanes d_red, d_green, d_blue, d_depth, d_opacity;
};

struct Images {
  const float *color, *opacity, *blended_depth, *d_color, *d_opacity, *d_blended_depth;

  // For kLanes pixels along a row of the tile. Outside the image they are finished, and all is 0.
  SB_INLINE PixelGradients along_row(const Tile& tile, int x, int y) const {
    const int count = y < tile.rows ? tile.columns - x : 0;
    if (count <= 0) return PixelGradients();
    const Index gray = tile.view * tile.plane + tile.pixel(x, y), red = gray + 2 * tile.view * tile.plane;
    const Index green = red + tile.plane, blue = green + tile.plane;
    const auto at = [=](const float* image, Index place) { return load_some(image + place, count); };
    PixelGradients p = {lane_numbers() < count ? filled<Lanes>(1.0f) : Lanes{},
                        Lanes{},
                        at(d_color, red),
                        at(d_color, green),
                        at(d_color, blue),
                        at(d_blended_depth, gray),
                        at(d_opacity, gray)};
    p.behind = at(color, red) * p.d_red + at(color, green) * p.d_green + at(color, blue) * p.d_blue +
               at(opacity, gray) * p.d_opacity + at(blended_depth, gray) * p.d_depth;
    return p;
  }

  void read(const Tile& tile, PixelGradients* pixels) const {
    for (int y = 0; y < kTile; ++y) {
      for (int x = 0; x < kTile; x += kLanes) {
        const PixelGradients row = along_row(tile, x, y);
        const auto* from = reinterpret_cast<const float*>(&row);
        SB_UNROLL for (int lane = 0; lane < kLanes; lane += kPatch) {
          const unsigned place = ((y / kPatch * kPatchesAcross + (x + lane) / kPatch) * kPatch + y % kPatch) * kPatch;
          auto* to = reinterpret_cast<float*>(pixels + place / kLanes) + place % kLanes;
          SB_UNROLL for (unsigned field = 0; field < sizeof row / sizeof(float); field += kLanes) {
            std::memcpy(to + field, from + field + lane, kPatch * sizeof(float));
          }
        }
      }
    }
  }
};

SB_INLINE void add_moments(const ReadySplat& splat, Lanes du, Lanes dv, PixelGradients& pixels, Lanes* moments) {
  const Lanes before = pixels.transmittance, alpha = splat.alpha_at(du, dv, before);
  const Lanes weight = alpha * before, clear = 1.0f - alpha;
  const Lanes own = weight * (pixels.d_opacity + pixels.d_red * splat.red + pixels.d_green * splat.green +
                              pixels.d_blue * splat.blue + pixels.d_depth * splat.depth_at(du, dv));
  pixels.transmittance = before * clear;
  pixels.behind -= own;
  // More alpha adds to the splat's own share and dims all that lies behind it.
  const Lanes q = alpha < kMaxAlpha ? own - pixels.behind * (alpha / clear) : Lanes{};
  const Lanes qu = q * du, qv = q * dv, wg = weight * pixels.d_depth;
  moments[kQ] += q, moments[kQU] += qu, moments[kQV] += qv;
  moments[kQUU] += qu * du, moments[kQUV] += qu * dv, moments[kQVV] += qv * dv;
  moments[kWRed] += weight * pixels.d_red;
  moments[kWGreen] += weight * pixels.d_green;
  moments[kWBlue] += weight * pixels.d_blue;
  moments[kWG] += wg, moments[kWGU] += wg * du, moments[kWGV] += wg * dv;
  moments[kWeight] += weight, moments[kPull] += magnitude(q);
}

SB_INLINE void splat_backward(const ReadySplat splat, uint64_t mask, const PixelPlaces& places, PixelGradients* pixels,
                              float* sums) {
  Lanes moments[kSplatFloats];
  SB_UNROLL for (int moment = 0; moment < kSplatFloats; ++moment) moments[moment] = Lanes{};
  for_patches(mask, [&](unsigned patch) __attribute__((always_inline)) {
    SB_UNROLL for (int part = 0; part < kParts; ++part) {
      add_moments(splat, places.u(patch) - splat.u, places.v(patch, part) - splat.v, pixels[patch * kParts + part],
                  moments);
    }
  });
  SB_UNROLL for (int first = 0; first < kSplatFloats; first += kLanes) {
    store_lanes(sum_each(moments + first), sums + first);
  }
}

// `next` has, for each run, the place of its next moments.
void tile_backward(const Tile& tile, const SplatSource& source, const Entry* entries, const uint64_t* masks,
                   Index count, PixelGradients* pixels, Index* next, float* entry_moments) {
  const PixelPlaces places;
  Batch batch;
  while (count > 0 && !masks[count - 1]) --count;
  for (Index done = 0; done < count; done += batch.size) {
    batch.load(tile, source, entries + done, count - done, 0);
    for (int k = 0; k < batch.size; ++k) {
      if (!masks[done + k]) continue;
      const uint32_t gaussian = uint32_t(entries[done + k]);
      float* sums = entry_moments + next[gaussian / kRun]++ * kSplatFloats;
      __builtin_prefetch(sums, /*for writing*/ 1);
      splat_backward(batch[k], masks[done + k], places, pixels, sums);
      sums[kPlaceInRun] = float(gaussian % kRun);
    }
  }
}

}  // namespace

void blend_backward(SB_LIST_PARAMETERS, const uint64_t* masks, const float* color, const float* opacity,
                    const float* blended_depth, const float* d_color, const float* d_opacity,
                    const float* d_blended_depth, const Index* cells, Index* cell_ends, float* entry_moments) {
  const Layout layout = SB_LAYOUT;
  const Images images{color, opacity, blended_depth, d_color, d_opacity, d_blended_depth};
  for_tiles_by_length(layout, tile_starts, [&](int number) {
    const Tile tile(layout, number);
    const auto cell = [&](int run) { return layout.first_cell(tile.view, run) + number % layout.tiles; };
    std::vector<Index> next(layout.runs);
    for (int run = 0; run < layout.runs; ++run) next[run] = cells[cell(run)];
    PixelGradients pixels[kSets];
    images.read(tile, pixels);
    const Index start = tile_starts[number];
    tile_backward(tile, {splats + layout.first_splat(tile.view) * kSplatFloats}, entries + start, masks + start,
                  tile_starts[number + 1] - start, pixels, next.data(), entry_moments);
    for (int run = 0; run < layout.runs; ++run) cell_ends[cell(run)] = next[run];
  });
}
