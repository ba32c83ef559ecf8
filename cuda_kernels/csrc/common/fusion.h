// TSDF fusion of depth images into blocks of 8 x 8 x 8 voxels.
//
// Voxels are (slots, kVoxelPlanes, 512) floats, x fastest. Voxel (i, j, k) of the block at (x, y, z) lies
// at (8 x + i, 8 y + j, 8 z + k) voxel sizes.
//
// A camera is three 3 x 4 matrices between the world and (u z, v z, z), where z is depth and pixel (0, 0) spans
// u and v from 0 to 1.
#pragma once
#include "block_table.h"

// The distance is in units of the truncation: 1 is free space, and below 0 is behind the surface.
enum VoxelPlane { kDistance, kConfidence, kVoxelRed, kVoxelGreen, kVoxelBlue, kColorConfidence, kVoxelPlanes };
enum CameraMatrix { kWorldFromDepth = 0, kDepthFromWorld = 12, kColorFromWorld = 24 };

constexpr float kLargestReading = 1e30f;  // depth or confidence beyond this is unknown, as NaN is

struct Affine {
  float m[12];
  SB_INLINE explicit Affine(const float* rows) {
    SB_UNROLL for (int k = 0; k < 12; ++k) m[k] = rows[k];
  }
  template <class T>
  SB_INLINE Vec3<T> times(Vec3<T> p) const {
    return {m[3] + m[0] * p.x + m[1] * p.y + m[2] * p.z, m[7] + m[4] * p.x + m[5] * p.y + m[6] * p.z,
            m[11] + m[8] * p.x + m[9] * p.y + m[10] * p.z};
  }
};

// The blocks that a pixel's ray crosses within the truncation of its depth, sampled every half block at the most.
struct BlockSearch {
  Affine world_from_depth;
  float blocks_per_metre, reach;
  int steps;  // to each side of the surface
  float step_length;

  SB_INLINE BlockSearch(const float* camera, float voxel_size, float truncation, float reach)
      : world_from_depth(camera + kWorldFromDepth),
        blocks_per_metre(1.0f / (kBlockSide * voxel_size)),
        reach(reach),
        // The slack keeps a truncation of exactly half a block from taking more steps on one device than another.
        steps(int(ceilf(2.0f * truncation * blocks_per_metre - 1e-4f))),
        step_length(truncation / steps) {}

  // The coordinates of a block. Where there is none, x is kKeyOffset.
  template <class T>
  SB_INLINE Vec3<T> block_at(T column, T row, T measured, int step) const {
    constexpr float kHalfVoxel = 0.5f / kBlockSide;
    const T z = measured + step_length * step;
    const Vec3<T> p =
        world_from_depth.times(Vec3<T>{(column + 0.5f) * z, (row + 0.5f) * z, z}) * filled<T>(blocks_per_metre);
    const T extent = magnitude(p.x) + magnitude(p.y) + magnitude(p.z);
    const auto valid = measured > 0.0f && measured < reach && extent < float(kKeyOffset - 2);
    return {valid ? round_down(p.x + kHalfVoxel) : filled<T>(kKeyOffset), round_down(p.y + kHalfVoxel),
            round_down(p.z + kHalfVoxel)};
  }
};

// `count` is the number of pixels. Depth from `reach` on is left out.
#define SB_SEARCH_PARAMETERS \
  int count, const float *depth, const float *camera, int width, float voxel_size, float truncation, float reach
#define SB_SEARCH BlockSearch(camera, voxel_size, truncation, reach)

template <class T>
SB_INLINE auto in_image(T u, T v, int width, int height) {
  return u >= 0.0f && u < float(width) && v >= 0.0f && v < float(height);
}

// Where voxels fall in a frame, and how far they are in front of its surface: -1 or less if it does not see them.
template <class T>
struct Sighting {
  T u, v, color_u, color_v, distance;
  SB_INLINE auto seen() const { return distance > -1.0f; }
};

// Averages one frame into voxels.
struct Integration {
  const Index* keys;
  float* voxels;
  const float *depth, *confidence;
  const unsigned char* color;  // (color_height, color_width, 3); the width is 0 if the frame has none
  Affine depth_from_world, color_from_world;
  int width, height, color_width, color_height;
  float voxel_size, inverse_truncation;

  SB_INLINE float* planes_of(int slot) const { return voxels + Index(slot) * kVoxelPlanes * kBlockVoxels; }

  // `rows` counts voxels within the block whose first voxel is `first`.
  template <class Rows, class T = typename Rows::Value>
  SB_INLINE Sighting<T> sight(Vec3<float> first, const Rows& rows) const {
    const T number = rows.number(), line = round_down(number / float(kBlockSide)),
            k = round_down(line / float(kBlockSide));
    const Vec3<T> voxel = {first.x + (number - line * float(kBlockSide)), first.y + (line - k * float(kBlockSide)),
                           first.z + k};
    const Vec3<T> world = voxel * filled<T>(voxel_size), p = depth_from_world.times(world),
                  q = color_from_world.times(world);
    const T inverse_depth = 1.0f / p.z, u = p.x * inverse_depth, v = p.y * inverse_depth;
    const T measured = pixel_at(depth, width, u, v, p.z > 0.0f && in_image(u, v, width, height));
    const T distance =
        measured > 0.0f && measured < kLargestReading ? (measured - p.z) * inverse_truncation : filled<T>(-1.0f);
    return {u, v, q.x * inverse_depth, q.y * inverse_depth, distance};
  }

  template <class Rows, class T>
  SB_INLINE void update(float* planes, const Rows& rows, const Sighting<T>& at) const {
    // Voxels far behind the surface get less weight, since they would thicken a thin wall on its other side.
    const T fading = at_most(2.0f * (1.0f + at.distance), filled<T>(1.0f));
    const T trust = pixel_at(confidence, width, at.u, at.v, at.seen());
    const T weight = trust > 0.0f && trust < kLargestReading ? fading * trust : T{};
    const auto painted = magnitude(at.distance) < 1.0f && in_image(at.color_u, at.color_v, color_width, color_height);
    const T value[] = {at_most(at.distance, filled<T>(1.0f))};
    if (!any_of(painted)) return average(rows, planes + kDistance * kBlockVoxels, value, weight);

    const Vec3<T> rgb =
        color_at(color, color_width, color_height, at.color_u, at.color_v, painted) * filled<T>(1.0f / 255.0f);
    const T paint[] = {rgb.x, rgb.y, rgb.z};
    average(rows, planes + kDistance * kBlockVoxels, value, weight);
    average(rows, planes + kVoxelRed * kBlockVoxels, paint, painted ? weight : T{});
  }

  // The planes of kCount weighted means are followed by the plane of their total weight.
  template <int kCount, class Rows, class T>
  static SB_INLINE void average(const Rows& rows, float* planes, const T (&values)[kCount], T weight) {
    T means[kCount];
    SB_UNROLL for (int k = 0; k < kCount; ++k) means[k] = rows.load(planes + k * kBlockVoxels);
    const T total = rows.load(planes + kCount * kBlockVoxels) + weight, share = weight / total;
    SB_UNROLL for (int k = 0; k < kCount; ++k) {
      rows.store(weight > 0.0f ? means[k] + share * (values[k] - means[k]) : means[k], planes + k * kBlockVoxels);
    }
    rows.store(total, planes + kCount * kBlockVoxels);
  }
};

#define SB_INTEGRATION_PARAMETERS                                                                      \
  int count, const Index *keys, float *voxels, const float *depth, const float *confidence,            \
      const unsigned char *color, const float *camera, int width, int height, int color_width,         \
      int color_height, float voxel_size, float truncation
#define SB_INTEGRATION                                                                                 \
  Integration{keys, voxels, depth, confidence, color, Affine(camera + kDepthFromWorld),                \
              Affine(camera + kColorFromWorld), width, height, color_width, color_height, voxel_size,  \
              1.0f / truncation}
