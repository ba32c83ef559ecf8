// Soft shadows of convex hulls, under one wide lamp and an even sky.
//
// A caster is a row of kCasterFloats: its body, the center and radius of a ball around it, the radius of one
// inside it, and kHullPlanes planes (a unit normal and an offset), all in its body's frame. Body 0 is the world.
// Images are shaded on a lattice of every kShadeStep-th pixel, and interpolated within each surface.
#pragma once
#include "portable.h"

constexpr int kHullPlanes = 24, kCasterFloats = 6 + 4 * kHullPlanes, kShadeStep = 4;
constexpr int kSkySamples = 3, kMostPivots = 6;
constexpr float kSkin = 0.006f;        // metres
constexpr float kLevel = 0.9f;         // a cosine
constexpr float kFoot = 0.004f;        // metres
constexpr float kSameSurface = 0.08f;  // a share of depth

using Point = Vec3<float>;

SB_INLINE Point point_at(const float* values) { return {values[0], values[1], values[2]}; }

// How high above a point each sample of the sky lies, in radii of the caster.
SB_INLINE float sky_height(int sample) { return sample == 0 ? 0.15f : (sample == 1 ? 0.5f : 1.3f); }

// The fraction of a lamp's disk that lies beyond an edge at `x` radii from its center.
SB_INLINE float share_beyond(float x) {
  const float t = clamped_to(0.5f - 0.5f * x, 0.0f, 1.0f);
  return t * t * (3.0f - 2.0f * t);
}

struct Pose {
  Mat3<float> turn;
  Point shift;
  SB_INLINE explicit Pose(const float* rows)
      : turn{point_at(rows), point_at(rows + 4), point_at(rows + 8)}, shift{rows[3], rows[7], rows[11]} {}
};

// A point's signed distance from each plane of a hull.
struct Clearances {
  const float* planes;
  float from[kHullPlanes];
  int nearest = 0;

  SB_INLINE Clearances(const float* caster, Point point) : planes(caster + 6) {
    for (int k = 0; k < kHullPlanes; ++k) from[k] = dot(normal(k), point) - planes[4 * k + 3];
    for (int k = 1; k < kHullPlanes; ++k) nearest = from[k] > from[nearest] ? k : nearest;
  }
  SB_INLINE Point normal(int k) const { return point_at(planes + 4 * k); }

  // 0 for a point on or in the hull, but not at the rim of its underside. A pixel there shows the body itself,
  // whatever its id, or something in a hollow.
  SB_INLINE float apart(Point up) const {
    const float close = clamped_to(1.5f - from[nearest] / kSkin, 0.0f, 1.0f);
    float height = 1.0f, inset = 1.0f;
    for (int k = 0; close > 0.0f && k < kHullPlanes; ++k) {
      float& least = dot(normal(k), up) < -kLevel ? height : inset;
      least = at_most(-from[k], least);
    }
    return 1.0f - close * clamped_to(at_least(height / kFoot - 0.5f, inset / kFoot), 0.0f, 1.0f);
  }

  // A ray clears plane k by the angle from[k] u + slope[k], at the distance 1 / u. The least over u of the
  // greatest of those lines is the angle by which it misses the hull, and is found by exchanging pivots.
  SB_INLINE float lamp_hidden(Point to_lamp, float lamp_radius, float inner_radius) const {
    const float lift = at_least(1e-4f - from[nearest], 0.0f);
    float slope[kHullPlanes];
    int rising = nearest, falling = 0;
    for (int k = 0; k < kHullPlanes; ++k) slope[k] = dot(normal(k), to_lamp);
    for (int k = 1; k < kHullPlanes; ++k) falling = slope[k] > slope[falling] ? k : falling;
    if (from[falling] + lift >= 0.0f) return 0.0f;
    float u = 0.0f, miss = 0.0f;
    for (int pivot = 0; pivot < kMostPivots; ++pivot) {
      u = (slope[falling] - slope[rising]) / (from[rising] - from[falling]);
      const float floor = (from[rising] + lift) * u + slope[rising];
      if (floor > lamp_radius) return 0.0f;
      int top = rising;
      miss = floor;
      for (int k = 0; k < kHullPlanes; ++k) {
        const float angle = (from[k] + lift) * u + slope[k];
        top = angle > miss ? k : top, miss = at_least(angle, miss);
      }
      if (miss < floor + 1e-3f) break;
      (from[top] + lift >= 0.0f ? rising : falling) = top;
    }
    // A thin caster hides only a strip of the lamp.
    const float far_edge = at_least(miss + 2.0f * inner_radius * u, -miss);
    return share_beyond(miss / lamp_radius) - share_beyond(far_edge / lamp_radius);
  }

  SB_INLINE float sky_hidden(Point up, float radius) const {
    float gaps[kSkySamples], hidden = 0.0f;
    for (int s = 0; s < kSkySamples; ++s) gaps[s] = 0.0f;
    for (int k = 0; k < kHullPlanes; ++k) {
      const float rise = radius * dot(normal(k), up);
      for (int s = 0; s < kSkySamples; ++s) gaps[s] = at_least(from[k] + rise * sky_height(s), gaps[s]);
    }
    for (int s = 0; s < kSkySamples; ++s) {
      const float near = at_least(1.0f - gaps[s] / (radius * sky_height(s)), 0.0f);
      hidden += near * near / kSkySamples;
    }
    return hidden;
  }
};

struct Hidden {
  float lamp, sky;
};

struct Casters {
  const float* casters;
  int caster_count;
  const float* poses;  // (bodies, 3, 4): from each body to the frame that the points are in
  // From body 0's origin: the lamp's direction, its angular radius, its RGB share, the sky's, and 1 / its distance.
  const float* light;

  SB_INLINE Point way_to_lamp(Point point) const {
    const Pose world(poses);
    const Point way = world.turn.times(point_at(light));
    if (light[10] == 0.0f) return way;
    const Point nearer = way - (point - world.shift) * light[10];
    return nearer * (1.0f / square_root(at_least(dot(nearer, nearer), 1e-12f)));
  }

  // No body shades itself, and only body 0 is shaded from the sky.
  SB_INLINE Hidden hidden_by_others(Point point, int own_body) const {
    const Pose world(poses);
    const Point to_lamp = way_to_lamp(point), up = world.turn.times({0.0f, 0.0f, 1.0f});
    Hidden sum = {0.0f, 0.0f};
    for (const float* caster = casters; caster < casters + caster_count * kCasterFloats; caster += kCasterFloats) {
      if (int(caster[0]) == own_body) continue;
      const Pose pose(poses + 12 * int(caster[0]));
      const Point to_center = pose.turn.times(point_at(caster + 1)) + pose.shift - point;
      const float radius = caster[4], along = dot(to_center, to_lamp), reach = radius + light[3] * (along + radius);
      const bool in_beam = along > -radius && dot(to_center, to_center) - along * along < reach * reach;
      const float highest = radius * sky_height(kSkySamples - 1);
      const Point from_sky = to_center - up * highest;
      const bool near = own_body == 0 && dot(from_sky, from_sky) < (radius + highest) * (radius + highest);
      if (!in_beam && !near) continue;
      const Clearances hull(caster, pose.turn.transposed_times(point - pose.shift));
      const Point own_up = pose.turn.transposed_times(up);
      const float apart = hull.apart(own_up);
      if (apart == 0.0f) continue;
      if (in_beam) sum.lamp += apart * hull.lamp_hidden(pose.turn.transposed_times(to_lamp), light[3], caster[5]);
      if (near) sum.sky += apart * hull.sky_hidden(own_up, radius);
    }
    return {at_most(sum.lamp, 1.0f), at_most(sum.sky, 1.0f)};
  }

  // The side of a body that faces away from the lamp is already unlit.
  SB_INLINE float facing(Point point, int body, Point to_lamp) const {
    const Pose pose(poses + 12 * body);
    float least = 1e30f, cosine = 1.0f;
    for (const float* caster = casters; caster < casters + caster_count * kCasterFloats; caster += kCasterFloats) {
      if (int(caster[0]) != body) continue;
      const Clearances hull(caster, pose.turn.transposed_times(point - pose.shift));
      if (hull.from[hull.nearest] >= least) continue;
      least = hull.from[hull.nearest], cosine = dot(pose.turn.times(hull.normal(hull.nearest)), to_lamp);
    }
    return clamped_to(cosine / at_least(light[2], 0.1f), 0.0f, 1.0f);
  }

  // Where a body meets the ground at z = 0, pixels belong to either by chance, so both are shaded alike.
  SB_INLINE Hidden hidden_at(Point point, int own_body) const {
    const Pose world(poses);
    const float height = magnitude(world.turn.transposed_times(point - world.shift).z);
    const float grounded = own_body == 0 ? 1.0f : clamped_to(1.5f - height / kFoot, 0.0f, 1.0f);
    const Hidden ground = grounded > 0.0f ? hidden_by_others(point, 0) : Hidden{0.0f, 0.0f};
    float lamp = grounded < 1.0f ? hidden_by_others(point, own_body).lamp : 0.0f;
    if (lamp > 0.0f) lamp *= facing(point, own_body, way_to_lamp(point));
    return {lamp + grounded * (ground.lamp - lamp), grounded * ground.sky};
  }

  // The gain on stored colors, which are proportional to the square root of the light.
  SB_INLINE Point gain_at(Point point, int own_body) const {
    const Hidden hidden = hidden_at(point, own_body);
    const Point left = Point{1.0f, 1.0f, 1.0f} - point_at(light + 4) * hidden.lamp - point_at(light + 7) * hidden.sky;
    return {square_root(at_least(left.x, 0.0f)), square_root(at_least(left.y, 0.0f)), square_root(at_least(left.z, 0.0f))};
  }

  SB_INLINE void write_hidden(Index row, const float* points, const int* bodies, float* hidden) const {
    const Hidden found = hidden_at(point_at(points + 3 * row), bodies[row]);
    hidden[2 * row] = found.lamp, hidden[2 * row + 1] = found.sky;
  }
};

// An item is a node of the lattice, which also stands for the cell of pixels below it and to its right.
struct ShadedImages {
  Casters first_view;
  int body_count;
  const float* pinholes;
  const float* depth;
  const int* ids;
  int width, height;

  SB_INLINE int across() const { return (width - 1) / kShadeStep + 2; }
  SB_INLINE int down() const { return (height - 1) / kShadeStep + 2; }
  SB_INLINE Index pixel(int view, int x, int y) const {
    return (Index(view) * height + at_most(y, height - 1)) * width + at_most(x, width - 1);
  }

  SB_INLINE Point gain_at(int view, int x, int y) const {
    x = at_most(x, width - 1), y = at_most(y, height - 1);
    const float z = depth[pixel(view, x, y)], *camera = pinholes + 4 * view;
    if (!(z > 0.0f)) return {1.0f, 1.0f, 1.0f};
    Casters posed = first_view;
    posed.poses += Index(view) * body_count * 12;
    const Point ray = {(float(x) - camera[2]) / camera[0], (float(y) - camera[3]) / camera[1], 1.0f};
    return posed.gain_at(ray * z, ids[pixel(view, x, y)]);
  }

  SB_INLINE void write_node(int node, float* gains) const {
    const Point gain = gain_at(node / (across() * down()), node % across() * kShadeStep, node / across() % down() * kShadeStep);
    gains[3 * Index(node)] = gain.x, gains[3 * Index(node) + 1] = gain.y, gains[3 * Index(node) + 2] = gain.z;
  }

  SB_INLINE void shade_cell(int node, const float* gains, unsigned char* rgb) const {
    const int view = node / (across() * down()), left = node % across() * kShadeStep, top = node / across() % down() * kShadeStep;
    if (left >= width || top >= height) return;
    Point corners[4];
    Index places[4];
    float light = 0.0f;
    for (int c = 0; c < 4; ++c) {
      corners[c] = point_at(gains + 3 * Index(node + (c & 1) + (c >> 1) * across()));
      places[c] = pixel(view, left + (c & 1) * kShadeStep, top + (c >> 1) * kShadeStep);
      light += corners[c].x + corners[c].y + corners[c].z;
    }
    if (light > 11.995f) return;
    for (int y = top; y < at_most(top + kShadeStep, height); ++y) {
      for (int x = left; x < at_most(left + kShadeStep, width); ++x) {
        const Index at = pixel(view, x, y);
        const float u = float(x - left) / kShadeStep, v = float(y - top) / kShadeStep;
        Point sum = {0.0f, 0.0f, 0.0f};
        float total = 0.0f;
        for (int c = 0; c < 4; ++c) {
          const bool same = ids[places[c]] == ids[at] && magnitude(depth[places[c]] - depth[at]) <= kSameSurface * depth[at];
          const float weight = same ? (c & 1 ? u : 1.0f - u) * (c >> 1 ? v : 1.0f - v) + 1e-4f : 0.0f;
          sum = sum + corners[c] * weight, total += weight;
        }
        const Point gain = total > 0.0f ? sum * (1.0f / total) : gain_at(view, x, y);
        const float channels[3] = {gain.x, gain.y, gain.z};
        for (int k = 0; k < 3; ++k) rgb[3 * at + k] = (unsigned char)(float(rgb[3 * at + k]) * channels[k] + 0.5f);
      }
    }
  }
};

#define SB_CASTERS_PARAMETERS int count, const float *casters, int caster_count, const float *poses, const float *light
#define SB_CASTERS Casters{casters, caster_count, poses, light}
#define SB_SHADED_PARAMETERS \
  SB_CASTERS_PARAMETERS, int body_count, const float *pinholes, const float *depth, const int *ids, int width, int height
#define SB_SHADED ShadedImages{SB_CASTERS, body_count, pinholes, depth, ids, width, height}
