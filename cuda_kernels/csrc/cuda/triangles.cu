// Triangle meshes, with a cluster to a warp and a triangle to a lane. The whole warp shares a large triangle's pixels.
#include "../common/triangles.h"
#include "launch.cuh"

// From the top: 28 bits of nearness, 12 of the body and 24 of color. The greatest wins, in any order of the atomics.
using Sample = unsigned long long;
constexpr int kBodyBits = 12, kColorBits = 24, kDroppedBits = 3;
constexpr float kMostLanePixels = 16.0f;
static_assert(kClusterSize == kWarp);

SB_INLINE float pixels_under(const Triangle<float>& triangle) {
  return (triangle.right - triangle.left + 1.0f) * (triangle.bottom - triangle.top + 1.0f);
}

// Draws every `step`-th pixel of a triangle's box, from the pixel `first`.
SB_INLINE void draw_pixels(const Triangle<float>& triangle, int body, int first, int step, int width, Sample* image) {
  const int columns = int(triangle.right - triangle.left) + 1, rows = int(triangle.bottom - triangle.top) + 1;
  for (int k = first; k < columns * rows; k += step) {
    const int x = int(triangle.left) + k % columns, y = int(triangle.top) + k / columns;
    SB_UNROLL for (int sample = 0; sample < kSamples; ++sample) {
      const Fragment<float> fragment(triangle, float(x) + sample_u(sample), float(y) + sample_v(sample));
      if (!fragment.is_nearer_than(0.0f)) continue;
      const Vec3<float> color = fragment.color(triangle);
      const Sample surface = Sample(__float_as_uint(fragment.nearness) >> kDroppedBits) << kBodyBits | body;
      atomicMax(image + (Index(y) * width + x) * kSamples + sample,
                surface << kColorBits | int(color.x) | int(color.y) << 8 | int(color.z) << 16);
    }
  }
}

// Each mesh has `blocks` blocks in each view. `samples` is (views, height, width, kSamples), and starts as 0.
SB_KERNEL rasterize_meshes(SB_MESH_PARAMETERS, int blocks, Sample* samples) {
  const int item = blockIdx.x / blocks, view = item / mesh_count;
  const PosedMesh mesh(SB_MESH_INPUT, view, item % mesh_count, 0, height - 1);
  Sample* image = samples + Index(view) * height * width * kSamples;
  const int first = mesh.first_cluster + blockIdx.x % blocks * kWarps + warp_number();
  for (Index cluster = first; cluster < mesh.end_cluster; cluster += blocks * kWarps) {
    if (!mesh.may_show(cluster_balls + 4 * cluster)) continue;
    Triangle<float> triangle;
    const bool shows = mesh.set_up(OneRow{lane_number()}, clusters + cluster * kClusterFloats, triangle);
    const bool large = shows && pixels_under(triangle) > kMostLanePixels;
    if (shows && !large) draw_pixels(triangle, mesh.body, 0, 1, width, image);
    for (unsigned lanes = __ballot_sync(kAllLanes, large); lanes; lanes &= lanes - 1) {
      if (mesh.set_up(OneRow{__ffs(lanes) - 1}, clusters + cluster * kClusterFloats, triangle)) {
        draw_pixels(triangle, mesh.body, lane_number(), kWarp, width, image);
      }
    }
  }
}

SB_KERNEL resolve_samples(int count, const Sample* samples, unsigned char* rgb, float* depth, int* ids) {
  const Index pixel = thread_number();
  if (pixel >= count) return;
  float nearness[kSamples];
  int colors[kSamples], bodies[kSamples];
  Sample any = 0;
  SB_UNROLL for (int k = 0; k < kSamples; ++k) {
    const Sample sample = samples[pixel * kSamples + k];
    nearness[k] = __uint_as_float(unsigned(sample >> (kBodyBits + kColorBits)) << kDroppedBits);
    bodies[k] = int(sample >> kColorBits) & ((1 << kBodyBits) - 1), colors[k] = int(sample) & ((1 << kColorBits) - 1);
    any |= sample;
  }
  if (any) resolve_pixel(nearness, colors, bodies, rgb + 3 * pixel, depth + pixel, ids + pixel);
}
