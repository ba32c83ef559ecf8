// Fusing depth into blocks of 8 x 8 x 8 voxels.
//
// Voxels are (blocks, kVoxelPlanes, 512) floats, x fastest. Voxel (i, j, k) of the block at (x, y, z) lies
// at (8 x + i, 8 y + j, 8 z + k) voxel sizes. A block's key packs its three coordinates, 21 bits each.
#pragma once
#include "portable.h"

constexpr int kBlockSide = 8, kBlockVoxels = kBlockSide * kBlockSide * kBlockSide;
constexpr int kKeyBits = 21, kKeyOffset = 1 << (kKeyBits - 1);
constexpr Index kNoKey = -1;
constexpr int kMaxProbes = 128;

// The distance is in units of the truncation: 1 is free space, and below 0 is behind the surface.
enum VoxelPlane { kDistance, kConfidence, kVoxelRed, kVoxelGreen, kVoxelBlue, kColorConfidence, kVoxelPlanes };

SB_INLINE Vec3<float> first_voxel(Index key) {
  constexpr Index kMask = (1 << kKeyBits) - 1;
  return Vec3<float>{float((key & kMask) - kKeyOffset), float((key >> kKeyBits & kMask) - kKeyOffset),
                     float((key >> 2 * kKeyBits) - kKeyOffset)} * float(kBlockSide);
}

template <class T>
SB_INLINE Vec3<T> moved(const float* m, Vec3<T> p) {
  return {m[0] * p.x + m[1] * p.y + m[2] * p.z + m[3], m[4] * p.x + m[5] * p.y + m[6] * p.z + m[7],
          m[8] * p.x + m[9] * p.y + m[10] * p.z + m[11]};
}

// Returns what the slot held before.
SB_INLINE Index claim_if_empty(Index* slot, Index key) {
#ifdef __CUDACC__
  const Index held = *(volatile Index*)slot;
  return held != kNoKey ? held : Index(atomicCAS((unsigned long long*)slot, kNoKey, key));
#else
  Index held = __atomic_load_n(slot, __ATOMIC_RELAXED);
  if (held == kNoKey) __atomic_compare_exchange_n(slot, &held, key, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return held;
#endif
}

// Collects, in a hash set, the blocks that each pixel's ray crosses within the truncation of its depth.
struct BlockSearch {
  const float *depth, *pinhole, *world_from_camera;
  int width;
  float voxel_size, truncation;
  int capacity;  // a power of two. The slot after the last is set if a key found no room.
  Index* keys;

  SB_INLINE void insert(Index key) const {
    const unsigned start = unsigned((unsigned long long)key * 0x9E3779B97F4A7C15ull >> 32);
    for (int probe = 0; probe < kMaxProbes; ++probe) {
      const Index held = claim_if_empty(keys + ((start + probe) & (capacity - 1)), key);
      if (held == kNoKey || held == key) return;
    }
    claim_if_empty(keys + capacity, key);
  }

  SB_INLINE void visit(int pixel) const {
    const float measured = depth[pixel];
    if (!(measured > 0.0f)) return;
    const Vec3<float> ray = {(pixel % width - pinhole[2]) / pinhole[0], (pixel / width - pinhole[3]) / pinhole[1], 1.0f};
    const int steps = int(ceilf(truncation / (0.5f * kBlockSide * voxel_size)));  // half a block at the most
    Index previous = kNoKey;
    for (int step = -steps; step <= steps; ++step) {
      const Vec3<float> p = moved(world_from_camera, ray * (measured + truncation * step / steps)) *
                            (1.0f / (kBlockSide * voxel_size));
      if (!(magnitude(p.x) + magnitude(p.y) + magnitude(p.z) < kKeyOffset - 2)) continue;
      constexpr float kHalfVoxel = 0.5f / kBlockSide;
      const Index key = (Index(floorf(p.x + kHalfVoxel)) + kKeyOffset) |
                        (Index(floorf(p.y + kHalfVoxel)) + kKeyOffset) << kKeyBits |
                        (Index(floorf(p.z + kHalfVoxel)) + kKeyOffset) << 2 * kKeyBits;
      if (key != previous) insert(key);
      previous = key;
    }
  }
};

#define SB_SEARCH_PARAMETERS                                                                         \
  int count, const float *depth, const float *pinhole, const float *world_from_camera, int width,    \
      float voxel_size, float truncation, int capacity, Index *keys
#define SB_SEARCH BlockSearch{depth, pinhole, world_from_camera, width, voxel_size, truncation, capacity, keys}

template <class T>
struct NearestPixel {
  T column, row;
  decltype(T{} > T{} && T{} > T{}) inside;
  SB_INLINE NearestPixel(Vec3<T> p, const float* pinhole, int width, int height)
      : column(round_down(pinhole[0] * p.x / p.z + (pinhole[2] + 0.5f))),
        row(round_down(pinhole[1] * p.y / p.z + (pinhole[3] + 0.5f))),
        inside(p.z > 0.0f && column >= 0.0f && column < float(width) && row >= 0.0f && row < float(height)) {}
};

// Averages one frame into the voxels of the listed blocks.
struct Integration {
  const Index *slots, *keys;  // the blocks to update, and the key of every block
  float* voxels;
  const float *depth, *confidence;
  const unsigned char* color;  // (color_height, color_width, 3); the width is 0 if the frame has none
  const float *pinholes, *camera_from_world;  // the pinholes of depth, then colour
  int width, height, color_width, color_height;
  float voxel_size, truncation;

  // `rows` counts voxels within the block.
  template <class Rows, class T = typename Rows::Value>
  SB_INLINE void update(Index block, const Rows& rows) const {
    float* planes = voxels + slots[block] * kVoxelPlanes * kBlockVoxels;
    const Vec3<float> first = first_voxel(keys[slots[block]]);
    const T number = rows.number(), line = round_down(number / float(kBlockSide)), k = round_down(line / float(kBlockSide));
    const Vec3<T> voxel = {first.x + (number - line * float(kBlockSide)), first.y + (line - k * float(kBlockSide)), first.z + k};
    const Vec3<T> p = moved(camera_from_world, voxel * filled<T>(voxel_size));
    const NearestPixel<T> at(p, pinholes, width, height);
    const T measured = pixel_at(depth, width, 1, at.column, at.row, at.inside);
    const T distance = (measured - p.z) / truncation;
    const auto seen = measured > 0.0f && distance > -1.0f;
    if (!any_of(seen)) return;
    // What lies far behind the surface is a guess, and would swell a thin wall from its other side.
    const T fading = at_most(2.0f * (1.0f + distance), filled<T>(1.0f));
    const T weight = seen ? fading * pixel_at(confidence, width, 1, at.column, at.row, seen) : T{};
    average(rows, planes + kDistance * kBlockVoxels, at_most(distance, filled<T>(1.0f)),
            add_weight(rows, planes + kConfidence * kBlockVoxels, weight));

    const NearestPixel<T> in_color(p, pinholes + 4, color_width, color_height);
    const auto painted = seen && in_color.inside && distance < 1.0f;
    if (!any_of(painted)) return;
    const T share = add_weight(rows, planes + kColorConfidence * kBlockVoxels, painted ? weight : T{});
    SB_UNROLL for (int channel = 0; channel < 3; ++channel) {
      const T value = pixel_at(color + channel, color_width, 3, in_color.column, in_color.row, painted);
      average(rows, planes + (kVoxelRed + channel) * kBlockVoxels, value * (1.0f / 255.0f), share);
    }
  }

  // Returns the new weight's share of the total.
  template <class Rows, class T>
  static SB_INLINE T add_weight(const Rows& rows, float* plane, T weight) {
    const T total = rows.load(plane) + weight;
    rows.store(total, plane);
    return weight > 0.0f ? weight / total : T{};
  }

  template <class Rows, class T>
  static SB_INLINE void average(const Rows& rows, float* plane, T value, T share) {
    const T mean = rows.load(plane);
    rows.store(share > 0.0f ? mean + share * (value - mean) : mean, plane);
  }
};

// `count` is 512 times the number of slots.
#define SB_INTEGRATION_PARAMETERS                                                                      \
  int count, const Index *slots, const Index *keys, float *voxels, const float *depth,                 \
      const float *confidence, const unsigned char *color, const float *pinholes,                      \
      const float *camera_from_world, int width, int height, int color_width, int color_height,        \
      float voxel_size, float truncation
#define SB_INTEGRATION                                                                                 \
  Integration{slots, keys, voxels, depth, confidence, color, pinholes, camera_from_world,              \
              width, height, color_width, color_height, voxel_size, truncation}
