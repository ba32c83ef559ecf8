// Blending, a tile to a task. The tile's pixels stay in the first-level cache while its splats pass over them.
//
// A tile is 8 x 8 patches, a patch 4 x 4 pixels, and a patch's 16 pixels are kParts sets of lanes. The
// forward pass leaves each entry's mask of the patches that it drew on, and the backward pass follows it.
#include <vector>

#include "kernels.h"

namespace {

constexpr int kPatch = 4, kPatchesAcross = kTile / kPatch, kPatches = kPatchesAcross * kPatchesAcross;
constexpr int kParts = kPatch * kPatch / kLanes;
constexpr int kPrefetchDistance = 8;  // entries

struct Tile {
  int view, left, top, columns, rows;  // the last two are smaller at the image's edge
  Lanes u[kParts], v[kParts];          // the pixels of the first patch

  Tile(int number, int width, int height) {
    const int across = (width + kTile - 1) / kTile, down = (height + kTile - 1) / kTile;
    view = number / (across * down), left = number % across * kTile, top = number / across % down * kTile;
    columns = std::min(kTile, width - left), rows = std::min(kTile, height - top);
    for (int part = 0; part < kParts; ++part) {
      u[part] = to_float(left + lane_numbers() % kPatch);
      v[part] = to_float(top + (part * kLanes + lane_numbers()) / kPatch);
    }
  }

  static int count(int views, int width, int height) {
    return views * ((width + kTile - 1) / kTile) * ((height + kTile - 1) / kTile);
  }

  Lanes u_of(unsigned patch, int part) const { return u[part] + float(patch % kPatchesAcross * kPatch); }
  Lanes v_of(unsigned patch, int part) const { return v[part] + float(patch / kPatchesAcross * kPatch); }

  // Calls visit(set of lanes, lane, index in the images) for each pixel inside the image.
  template <class Visit>
  SB_INLINE void for_pixels(int width, int height, const Visit& visit) const {
    for (unsigned y = 0; y < unsigned(rows); ++y) {
      for (unsigned x = 0; x < unsigned(columns); ++x) {
        const unsigned place = ((y / kPatch * kPatchesAcross + x / kPatch) * kPatch + y % kPatch) * kPatch + x % kPatch;
        visit(place / kLanes, place % kLanes, PixelIndex(view, left + x, top + y, width, height));
      }
    }
  }

  SB_INLINE uint64_t patches_touched(const float* splat) const {
    const int first = int(clamped_to(splat[kV] - splat[kExtentV] - top, 0.0f, kTile - 1.0f)) / kPatch;
    const int last = int(clamped_to(splat[kV] + splat[kExtentV] - top, 0.0f, kTile - 1.0f)) / kPatch;
    uint64_t mask = 0;
    for (int patch = first * kPatchesAcross / kLanes * kLanes; patch < (last + 1) * kPatchesAcross; patch += kLanes) {
      const IntLanes patches = patch + lane_numbers();
      const Lanes x = to_float(left + (patches & (kPatchesAcross - 1)) * kPatch), y = to_float(top + (patches >> 3) * kPatch);
      mask |= uint64_t(bits_of(touches(splat, x, y, x + (kPatch - 1.0f), y + (kPatch - 1.0f)))) << patch;
    }
    return mask;
  }
};

// A stable radix sort on the depth, skipping the bytes in which all entries agree.
void sort_by_depth(uint64_t* entries, Index count) {
  if (count < 64) return std::sort(entries, entries + count);
  thread_local std::vector<uint64_t> spare;
  spare.resize(std::max<size_t>(spare.size(), count));
  uint32_t places[4][256] = {};
  for (Index k = 0; k < count; ++k) {
    SB_UNROLL for (int byte = 0; byte < 4; ++byte) ++places[byte][entries[k] >> (32 + 8 * byte) & 255];
  }
  uint64_t *from = entries, *to = spare.data();
  for (int byte = 0; byte < 4; ++byte) {
    const int shift = 32 + 8 * byte;
    if (places[byte][from[0] >> shift & 255] == count) continue;
    uint32_t total = 0;
    for (uint32_t& place : places[byte]) total += std::exchange(place, total);
    for (Index k = 0; k < count; ++k) to[places[byte][from[k] >> shift & 255]++] = from[k];
    std::swap(from, to);
  }
  if (from != entries) std::copy(from, from + count, entries);
}

// A copy of entry k's splat, which the compiler knows that no store to a pixel can change.
struct FetchedSplat {
  float fields[kSplatFloats];
  SB_INLINE FetchedSplat(const float* splats, const uint64_t* entries, Index k, Index end) {
    __builtin_prefetch(splats + Index(uint32_t(entries[std::min(k + kPrefetchDistance, end - 1)])) * kSplatFloats);
    const float* splat = splats + Index(uint32_t(entries[k])) * kSplatFloats;
    SB_UNROLL for (int field = 0; field < kSplatFloats; ++field) fields[field] = splat[field];
  }
};

void blend_tile(const Tile& tile, const float* splats, const uint64_t* entries, Index count, uint64_t* masks,
                Pixel<Lanes>* pixels) {
  uint64_t unfinished = 0;
  for (int patch = 0; patch < kPatches; ++patch) {
    const bool inside = patch % kPatchesAcross * kPatch < tile.columns && patch / kPatchesAcross * kPatch < tile.rows;
    unfinished |= uint64_t(inside) << patch;
  }
  Index k = 0;
  for (; k < count && unfinished; ++k) {
    const FetchedSplat splat(splats, entries, k, count);
    masks[k] = tile.patches_touched(splat.fields) & unfinished;
    for (uint64_t mask = masks[k]; mask; mask &= mask - 1) {
      const unsigned patch = __builtin_ctzll(mask);
      unsigned open = 0;
      SB_UNROLL for (int part = 0; part < kParts; ++part) {
        Pixel<Lanes>& pixel = pixels[patch * kParts + part];
        blend_splat(splat.fields, tile.u_of(patch, part), tile.v_of(patch, part), pixel);
        open |= bits_of(pixel.transmittance > kMinTransmittance);
      }
      unfinished ^= uint64_t(open == 0) << patch;
    }
  }
  std::fill(masks + k, masks + count, 0);
}

void blend_tile_backward(const Tile& tile, const float* splats, const uint64_t* entries, Index count,
                         const uint64_t* masks, PixelGradient<Lanes>* pixels, float* entry_moments) {
  for (Index k = 0; k < count; ++k) {
    if (!masks[k]) continue;
    const FetchedSplat splat(splats, entries, k, count);
    Lanes moments[kSplatFloats];
    SB_UNROLL for (int moment = 0; moment < kSplatFloats; ++moment) moments[moment] = Lanes{};
    for (uint64_t mask = masks[k]; mask; mask &= mask - 1) {
      const unsigned patch = __builtin_ctzll(mask);
      SB_UNROLL for (int part = 0; part < kParts; ++part) {
        blend_splat_backward(splat.fields, tile.u_of(patch, part), tile.v_of(patch, part), pixels[patch * kParts + part], moments);
      }
    }
    SB_UNROLL for (int first = 0; first < kSplatFloats; first += kLanes) {
      store_lanes(sum_each(moments + first), entry_moments + k * kSplatFloats + first);
    }
  }
}

// Each task sums for its own share of the Gaussians, in the order of the tiles, so the result repeats exactly.
void sum_over_tiles(const uint64_t* entries, const uint64_t* masks, Index begin, Index end, const float* entry_moments,
                    int count, float* moments) {
  parallel_ranges(count, std::max(kBinGrain, (count + 1) / 2), [&](Index low, Index high) {
    std::fill(moments + low * kSplatFloats, moments + high * kSplatFloats, 0.0f);
    for (Index k = begin; k < end; ++k) {
      const Index gaussian = uint32_t(entries[k]);
      if (gaussian < low || gaussian >= high || !masks[k]) continue;
      SB_UNROLL for (int first = 0; first < kSplatFloats; first += kLanes) {
        float* sum = moments + gaussian * kSplatFloats + first;
        store_lanes(load_lanes(sum) + load_lanes(entry_moments + k * kSplatFloats + first), sum);
      }
    }
  });
}

}  // namespace

void blend(SB_SPLAT_PARAMETERS, const Index* tile_starts, uint64_t* entries, uint64_t* masks, SB_IMAGE_PARAMETERS) {
  const Images images{color, opacity, blended_depth, depth, ids};
  parallel_for(Tile::count(view_count, width, height), [&](int number) {
    const Tile tile(number, width, height);
    const Index start = tile_starts[number], length = tile_starts[number + 1] - start;
    Pixel<Lanes> pixels[kPatches * kParts] = {};
    for (Pixel<Lanes>& pixel : pixels) pixel.transmittance = filled<Lanes>(1.0f);
    sort_by_depth(entries + start, length);
    blend_tile(tile, splats + Index(tile.view) * count * kSplatFloats, entries + start, length, masks + start, pixels);
    tile.for_pixels(width, height, [&](int set, int lane, PixelIndex at) {
      const Pixel<Lanes>& p = pixels[set];
      const Pixel<float> one = {p.transmittance[lane], p.red[lane],   p.green[lane], p.blue[lane],
                                p.blended_depth[lane], p.depth[lane], p.body[lane]};
      images.write(at, one, {red, green, blue});
    });
  });
}

void blend_backward(SB_SPLAT_PARAMETERS, const Index* tile_starts, const uint64_t* entries, const uint64_t* masks,
                    SB_IMAGE_GRADIENT_PARAMETERS, float* entry_moments, float* moments) {
  const ImageGradients images{color, opacity, blended_depth, d_color, d_opacity, d_blended_depth};
  parallel_for(Tile::count(view_count, width, height), [&](int number) {
    const Tile tile(number, width, height);
    PixelGradient<Lanes> pixels[kPatches * kParts] = {};  // outside the image they stay finished
    tile.for_pixels(width, height, [&](int set, int lane, PixelIndex at) {
      const PixelGradient<float> one = images.read(at);
      PixelGradient<Lanes>& p = pixels[set];
      p.transmittance[lane] = one.transmittance, p.behind[lane] = one.behind;
      p.d_red[lane] = one.d_red, p.d_green[lane] = one.d_green, p.d_blue[lane] = one.d_blue;
      p.d_depth[lane] = one.d_depth, p.d_opacity[lane] = one.d_opacity;
    });
    const Index start = tile_starts[number];
    blend_tile_backward(tile, splats + Index(tile.view) * count * kSplatFloats, entries + start,
                        tile_starts[number + 1] - start, masks + start, pixels, entry_moments + start * kSplatFloats);
  });
  const int tiles = Tile::count(1, width, height);
  for (Index view = 0; view < view_count; ++view) {
    sum_over_tiles(entries, masks, tile_starts[view * tiles], tile_starts[(view + 1) * tiles], entry_moments, count,
                   moments + view * count * kSplatFloats);
  }
}
