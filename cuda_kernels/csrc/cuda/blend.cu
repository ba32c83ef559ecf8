// Blending: a block to a tile, a warp to a patch of 8 x 4 pixels, a thread to a pixel.
//
// The block loads its splats into shared memory, kThreads at a time. Each warp then tests 32 of them at
// once against its own patch, and draws only those that touch it.
#include "../common/blend.h"
#include "launch.cuh"

constexpr int kPatchWidth = 8, kPatchHeight = kWarp / kPatchWidth;

struct Batch {
  float splats[kThreads][kSplatFloats + 1];  // an odd stride spreads a warp's reads over all the banks
  int numbers[kThreads];
};

struct Place {
  int lane, view, patch_left, patch_top, u, v;
  bool inside;
  SB_INLINE Place(int width, int height) {
    const Tile tile(width, height);
    const int warp = threadIdx.x / kWarp;
    lane = threadIdx.x % kWarp, view = tile.image;
    patch_left = tile.left + warp % (kTile / kPatchWidth) * kPatchWidth;
    patch_top = tile.top + warp / (kTile / kPatchWidth) * kPatchHeight;
    u = patch_left + lane % kPatchWidth, v = patch_top + lane / kPatchWidth;
    inside = u < width && v < height;
  }
};

// Calls draw(splat, its number) front to back, on whole warps, until `transmittance` says that all is drawn.
template <class Draw>
SB_INLINE void for_splats(const Place& place, const float* splats, const Index* tile_starts, const int* entries,
                          const float& transmittance, Batch& batch, Draw draw) {
  const Index end = tile_starts[blockIdx.x + 1];
  const float left = float(place.patch_left), top = float(place.patch_top);
  for (Index start = tile_starts[blockIdx.x]; start < end; start += kThreads) {
    // This barrier also keeps the last batch until every warp has finished with it.
    if (__syncthreads_count(transmittance > kMinTransmittance) == 0) break;
    const int size = int(at_most(end - start, Index(kThreads)));
    if (int(threadIdx.x) < size) {
      const int number = batch.numbers[threadIdx.x] = entries[start + threadIdx.x];
      SB_UNROLL for (int k = 0; k < kSplatFloats; ++k) batch.splats[threadIdx.x][k] = splats[Index(number) * kSplatFloats + k];
    }
    __syncthreads();
    for (int first = 0; first < size && __any_sync(kAllLanes, transmittance > kMinTransmittance); first += kWarp) {
      const bool touching = first + place.lane < size &&
          touches(batch.splats[first + place.lane], left, top, left + (kPatchWidth - 1), top + (kPatchHeight - 1));
      for (unsigned mask = __ballot_sync(kAllLanes, touching); mask; mask &= mask - 1) {
        const int k = first + __ffs(mask) - 1;
        draw(batch.splats[k], batch.numbers[k]);
      }
    }
  }
}

SB_KERNEL blend(const float* splats, int width, int height, const Index* tile_starts, const int* entries,
                SB_IMAGE_PARAMETERS) {
  __shared__ Batch batch;
  const Place place(width, height);
  Pixel<float> pixel{};
  pixel.transmittance = place.inside ? 1.0f : 0.0f;
  for_splats(place, splats, tile_starts, entries, pixel.transmittance, batch,
             [&](const float* splat, int) { blend_splat(splat, float(place.u), float(place.v), pixel); });
  if (place.inside) {
    const Images images{color, opacity, blended_depth, depth, ids};
    images.write(PixelIndex(place.view, place.u, place.v, width, height), pixel, {red, green, blue});
  }
}

// Sums 16 values over the warp in 16 shuffles, not 80: at each step a lane hands half of its values to a
// partner and takes over the partner's other half. Lanes 2 k and 2 k + 1 return the sum of value k.
template <int kCount>
SB_INLINE float sum_over_warp(float* values, int lane) {
  if constexpr (kCount == 1) {
    return values[0] + __shfl_xor_sync(kAllLanes, values[0], 1);
  } else {
    const bool upper = lane & kCount;
    SB_UNROLL for (int k = 0; k < kCount / 2; ++k) {
      const float low = values[k], high = values[k + kCount / 2];
      values[k] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kCount);
    }
    return sum_over_warp<kCount / 2>(values, lane);
  }
}

// `moments` starts at zero.
SB_KERNEL blend_backward(const float* splats, int width, int height, const Index* tile_starts, const int* entries,
                         SB_IMAGE_GRADIENT_PARAMETERS, float* moments) {
  __shared__ Batch batch;
  const Place place(width, height);
  const ImageGradients images{color, opacity, blended_depth, d_color, d_opacity, d_blended_depth};
  PixelGradient<float> pixel{};
  if (place.inside) pixel = images.read(PixelIndex(place.view, place.u, place.v, width, height));
  for_splats(place, splats, tile_starts, entries, pixel.transmittance, batch, [&](const float* splat, int number) {
    float own[kSplatFloats] = {};
    blend_splat_backward(splat, float(place.u), float(place.v), pixel, own);
    const float sum = sum_over_warp<kSplatFloats>(own, place.lane);
    if (place.lane % 2 == 0 && sum != 0.0f) atomicAdd(moments + Index(number) * kSplatFloats + place.lane / 2, sum);
  });
}
