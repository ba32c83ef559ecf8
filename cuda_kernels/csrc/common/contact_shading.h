// Gain maps that bodies carry in the plane that they stand on, applied to a run of pixels of one row at a time.
//
// A map is a row of kContactFloats: its body, its columns and rows, and a 3 x 4 matrix that takes a point of the
// body to a column, a row and a height in meters above the plane. A texel is three gains and a flag that any is not 1.
#pragma once
#include "shadows.h"

constexpr int kContactFloats = 15, kContactRun = 64;
constexpr int kUnitGain = 128;
constexpr float kFullContact = 0.012f, kNoContact = 0.03f;  // meters between a pixel's surface and the plane
constexpr float kFullUpright = 0.996f, kNoUpright = 0.94f;  // cosines of the body's tilt
constexpr float kLeastCarrier = 0.008f;                     // meters by which a carrier's origin lies below the plane

struct ContactImages {
  const float* maps;
  int map_count;
  const int* starts;  // of each map, in texels
  const unsigned char* texels;
  const float* poses;
  int body_count;
  const unsigned char* carriers;  // a flag for each body
  const float *pinholes, *depth;
  const int* ids;
  int width, height;

  static SB_INLINE float ramp(float x, float zero, float one) { return clamped((x - zero) * (1.0f / (one - zero)), 0.0f, 1.0f); }

  static SB_INLINE void multiply(unsigned char& value, int gain) {
    value = (unsigned char)at_most((unsigned(value * gain) + kUnitGain / 2) / kUnitGain, 255u);
  }

  // Bit 2k or 2k + 1 is set if a ray meets the plane before or beyond the map on axis k, and bit 4 if it misses it.
  static SB_INLINE int classify(Point eye, Point ray, const float* map) {
    const float fall = -ray.z, u = eye.x * fall + ray.x * eye.z, v = eye.y * fall + ray.y * eye.z;
    return (u < 0.0f) | (u > map[1] * fall) << 1 | (v < 0.0f) << 2 | (v > map[2] * fall) << 3 | (fall <= 0.0f) << 4;
  }

  SB_INLINE void shade_run(Index number, unsigned char* rgb) const {
    const int across = (width - 1) / kContactRun + 1, line = int(number / across), view = line / height;
    const int left = int(number % across) * kContactRun, length = at_most(kContactRun, width - left);
    const Index first = Index(line) * width + left;
    const float *camera = pinholes + 4 * view, *bodies = poses + Index(view) * body_count * 12;
    const Point start = {(float(left) - camera[2]) / camera[0], (float(line % height) - camera[3]) / camera[1], 1.0f};
    const Point up = {bodies[2], bodies[6], bodies[10]};
    for (int m = 0; m < map_count; ++m) {
      const float* map = maps + m * kContactFloats;
      const Pose body(bodies + 12 * int(map[0])), frame(map + 3);
      const Point eye = frame.turn.times(body.to_own_point(Point{})) + frame.shift;
      const Point ray = frame.turn.times(body.to_own_direction(start));
      const Point step = frame.turn.times(body.turn.x) * (1.0f / camera[0]);
      if (eye.z <= 0.0f || (classify(eye, ray, map) & classify(eye, ray + step * float(length), map))) continue;
      const float upright = ramp(dot(frame.turn.z, body.to_own_direction(up)), kNoUpright, kFullUpright);
      if (upright <= 0.0f) continue;

      int weights[kContactRun], places[kContactRun], shaded = 0;  // A weight of 256 is 1.
      const int owner = int(map[0]);
      const float columns = map[1], rows = map[2];
      for (int x = 0; x < length; ++x) {
        const Point through = ray + step * float(x);
        const float z = depth[first + x], reach = eye.z / at_least(-through.z, 1e-6f);
        const float u = eye.x + through.x * reach, v = eye.y + through.y * reach;
        const int weight = int(256.0f * upright * ramp(magnitude(eye.z + through.z * z), kNoContact, kFullContact) + 0.5f);
        weights[x] = (u >= 0.0f) & (u < columns) & (v >= 0.0f) & (v < rows) & (z > 0.0f) & (ids[first + x] != owner) ? weight : 0;
        places[x] = int(clamped(v, 0.0f, rows - 1.0f)) * int(columns) + int(clamped(u, 0.0f, columns - 1.0f));
        shaded |= weights[x];
      }
      if (!shaded) continue;
      int begin = 0, end = length;
      while (!weights[begin]) ++begin;
      while (!weights[end - 1]) --end;
      const unsigned char* const own = texels + 4 * Index(starts[m]);
      for (int x = begin; x < end; ++x) {
        const unsigned char* const texel = own + 4 * places[x];
        if (!weights[x] || !texel[3]) continue;
        if (const int id = ids[first + x]; id != 0) {  // Of the other bodies, only one that carries this one is shaded.
          if (id < 0 || id >= body_count || !carriers[id]) continue;
          const Point origin = body.to_own_point(Pose(bodies + 12 * id).shift);
          if (dot(frame.turn.z, origin) + frame.shift.z > -kLeastCarrier) continue;
        }
        unsigned char* const color = rgb + 3 * (first + x);
        if (weights[x] == 256) {
          SB_UNROLL for (int c = 0; c < 3; ++c) multiply(color[c], texel[c]);
        } else {
          SB_UNROLL for (int c = 0; c < 3; ++c) multiply(color[c], (256 * kUnitGain + weights[x] * (texel[c] - kUnitGain) + 128) >> 8);
        }
      }
    }
  }
};

#define SB_CONTACT_PARAMETERS                                                                                     \
  int count, const float *maps, int map_count, const int *starts, const unsigned char *texels, const float *poses, \
      int body_count, const unsigned char *carriers, const float *pinholes, const float *depth, const int *ids, int width, int height
#define SB_CONTACT \
  ContactImages{maps, map_count, starts, texels, poses, body_count, carriers, pinholes, depth, ids, width, height}
