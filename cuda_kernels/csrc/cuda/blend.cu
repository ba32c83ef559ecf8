// Blending, front to back: into the planar float images of training, or into a camera's 8-bit picture.
#include "patches.cuh"

constexpr int kUnrolled = 8;  // splats

struct BlendedPixel {
  float transmittance, red, green, blue, blended_depth;
  float depth;  // of the splat that took the pixel to half opaque
  int number;   // of that splat's Gaussian

  SB_INLINE bool solid() const { return transmittance <= 0.5f; }
  SB_INLINE float solid_depth() const { return solid() ? at_least(depth, kNearPlane) : 0.0f; }
  SB_INLINE Vec3<float> over(Vec3<float> background) const { return Vec3<float>{red, green, blue} + background * transmittance; }
};

template <class Fetch>
SB_INLINE BlendedPixel blend_pixel(List list, const Patch& patch, Fetch fetch) {
  __shared__ Batch batches[kWarps];
  Batch& batch = batches[warp_number()];
  BlendedPixel pixel{patch.inside ? 1.0f : 0.0f};
  for_batches(list, patch, pixel.transmittance, batch, fetch, [&](int size) {
    int still_clear = 0;  // splats that met the pixel less than half opaque
    for (int first = 0; first < size; first += kUnrolled) {
      SB_UNROLL for (int k = 0; k < kUnrolled; ++k) {
        const LocalSplat splat = batch.splats[first + k];
        const float weight = splat.alpha_at(patch, pixel.transmittance) * pixel.transmittance;
        if (!pixel.solid()) ++still_clear;
        pixel.transmittance -= weight;
        pixel.red += weight * splat.red, pixel.green += weight * splat.green, pixel.blue += weight * splat.blue;
        pixel.blended_depth += weight * splat.depth_at(patch);
      }
    }
    if (still_clear && pixel.solid()) {
      pixel.depth = batch.splats[still_clear - 1].depth_at(patch), pixel.number = batch.numbers[still_clear - 1];
    }
  });
  return pixel;
}

SB_KERNEL_FOR(4) blend(SB_LIST_PARAMETERS, const Footprint* footprints, const int* bodies, int count, int width, int height,
                       float red, float green, float blue, float* color, float* opacity, float* blended_depth,
                       float* depth, int* ids) {
  const Patch patch(width, height);
  const BlendedPixel pixel = blend_pixel(List::of(blockIdx.x, ends, lengths, entries), patch,
                                         [&](int number) { return footprints[Index(patch.view) * count + number]; });
  if (!patch.inside) return;
  const Vec3<float> blended = pixel.over({red, green, blue});
  color[patch.red] = blended.x, color[patch.red + patch.plane] = blended.y, color[patch.red + 2 * patch.plane] = blended.z;
  opacity[patch.gray] = 1.0f - pixel.transmittance, blended_depth[patch.gray] = pixel.blended_depth;
  depth[patch.gray] = pixel.solid_depth(), ids[patch.gray] = pixel.solid() ? bodies[pixel.number] : 0;
}

SB_INLINE unsigned char byte_of(float value) { return (unsigned char)(rintf(255.0f * clamped_to(value, 0.0f, 1.0f))); }

// With a static layer (`has_backdrop`), patches that are not `touched` are copied from it, and the first `still_count`
// numbers are those of its footprints.
SB_KERNEL_FOR(5) draw(SB_LIST_PARAMETERS, const Footprint* footprints, const int* bodies, int count, int width, int height,
                      float red, float green, float blue, unsigned char* rgb, float* depth, int* ids, int has_backdrop,
                      const int* touched, int still_count, const Footprint* still_footprints,
                      const unsigned char* still_rgb, const float* still_depth) {
  const Patch patch(width, height);
  if (has_backdrop && !(touched[blockIdx.x] >> warp_number() & 1)) {
    if (!patch.inside) return;
    const Index still = patch.gray - patch.view * patch.plane;
    SB_UNROLL for (int channel = 0; channel < 3; ++channel) rgb[3 * patch.gray + channel] = still_rgb[3 * still + channel];
    depth[patch.gray] = still_depth[still], ids[patch.gray] = 0;
    return;
  }
  const BlendedPixel pixel = blend_pixel(List::of(blockIdx.x, ends, lengths, entries), patch, [&](int number) {
    return *(number < still_count ? still_footprints + number : footprints + (Index(patch.view) * count + number - still_count));
  });
  if (!patch.inside) return;
  const Vec3<float> blended = pixel.over({red, green, blue});
  rgb[3 * patch.gray] = byte_of(blended.x), rgb[3 * patch.gray + 1] = byte_of(blended.y), rgb[3 * patch.gray + 2] = byte_of(blended.z);
  depth[patch.gray] = pixel.solid_depth();
  ids[patch.gray] = pixel.solid() && pixel.number >= still_count ? bodies[pixel.number - still_count] : 0;
}
