// Blending a tile's splats front to back.
#pragma once
#include "batch.h"

struct Pixels {
  Lanes transmittance, red, green, blue, depth, body, blended_depth;

  SB_INLINE Vec3<Lanes> over(Vec3<float> background) const {
    return {red + transmittance * background.x, green + transmittance * background.y,
            blue + transmittance * background.z};
  }
  SB_INLINE Lanes solid_depth() const {
    return transmittance <= 0.5f ? at_least(depth, filled<Lanes>(kNearPlane)) : Lanes{};
  }
  SB_INLINE IntLanes solid_id() const { return to_int(transmittance <= 0.5f ? body : Lanes{}); }
};

template <bool kBlendsDepth>
SB_INLINE void blend_splat(const ReadySplat& splat, Lanes du, Lanes dv, Pixels& pixels) {
  const Lanes before = pixels.transmittance, alpha = splat.alpha_at(du, dv, before);
  const Lanes weight = alpha * before, depth = splat.depth_at(du, dv);
  // As a product it cannot rise when a splat is added in front, even by rounding. The static layer needs that.
  pixels.transmittance = before * (1.0f - alpha);
  pixels.red += weight * splat.red;
  pixels.green += weight * splat.green;
  pixels.blue += weight * splat.blue;
  if constexpr (kBlendsDepth) pixels.blended_depth += weight * depth;
  // The last splat to write these is the one that takes the pixel to half opaque.
  const IntLanes clear = before > 0.5f;
  pixels.depth = clear ? depth : pixels.depth;
  pixels.body = clear ? filled<Lanes>(splat.body) : pixels.body;
}

SB_INLINE uint64_t finished_among(uint64_t patches, const Pixels* pixels) {
  uint64_t finished = 0;
  for_patches(patches, [&](unsigned patch) {
    unsigned open = 0;
    SB_UNROLL for (int part = 0; part < kParts; ++part) {
      open |= bits_of(pixels[patch * kParts + part].transmittance > kMinTransmittance);
    }
    finished |= uint64_t(open == 0) << patch;
  });
  return finished;
}

// Fills the `pixels` of the patches `open` from sorted entries, and each entry's mask. Never inlined, so that all
// its callers round alike.
template <bool kBlendsDepth>
__attribute__((noinline)) void blend_tile(const Tile& tile, const SplatSource& source, const Entry* entries,
                                          Index count, uint64_t open, uint64_t* masks, Pixels* pixels) {
  for_patches(open, [&](unsigned patch) {
    std::fill_n(pixels + patch * kParts, kParts, Pixels{filled<Lanes>(1.0f), {}, {}, {}, {}, {}, {}});
  });
  const PixelPlaces places;
  Batch batch;
  Index done = 0;
  for (; done < count && open; done += batch.size) {
    batch.load(tile, source, entries + done, count - done, open);
    uint64_t touched = 0;
    for (int k = 0; k < batch.size; ++k) {
      touched |= masks[done + k] = batch.mask(k);
      const ReadySplat splat = batch[k];
      for_patches(batch.mask(k), [&](unsigned patch) __attribute__((always_inline)) {
        SB_UNROLL for (int part = 0; part < kParts; ++part) {
          blend_splat<kBlendsDepth>(splat, places.u(patch) - splat.u, places.v(patch, part) - splat.v,
                                    pixels[patch * kParts + part]);
        }
      });
    }
    open &= ~finished_among(touched, pixels);
  }
  std::fill(masks + done, masks + count, 0);
}
