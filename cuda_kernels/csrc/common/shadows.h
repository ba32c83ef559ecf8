// Soft shadows of convex hulls, under one wide lamp and an even sky.
//
// A caster is a row of kCasterFloats: its body, the center and radius of a ball around it, the radius of one
// inside it, and kHullPlanes planes (a unit normal and an offset), all in its body's frame. Body 0 is the world.
// T holds one point under CUDA, and one in each lane on the CPU (portable.h).
#pragma once
#include "portable.h"

constexpr int kHullPlanes = 24, kCasterFloats = 6 + 4 * kHullPlanes;
constexpr int kSkySamples = 3, kMostPivots = 6;
constexpr float kSkin = 0.006f;     // metres
constexpr float kLevel = 0.9f;      // a cosine
constexpr float kFoot = 0.004f;     // metres
constexpr float kRounding = 0.01f;  // metres over which the faces of a hull blend into each other

using Point = Vec3<float>;

SB_INLINE Point point_at(const float* values) { return {values[0], values[1], values[2]}; }

// How high above a point each sample of the sky lies, in radii of the caster.
SB_INLINE float sky_height(int sample) { return sample == 0 ? 0.15f : (sample == 1 ? 0.5f : 1.3f); }

// The fraction of a lamp's disk that lies beyond an edge at `x` radii from its center.
template <class T>
SB_INLINE T share_beyond(T x) {
  const T t = clamped_to(0.5f - 0.5f * x, 0.0f, 1.0f);
  return t * t * (3.0f - 2.0f * t);
}

struct Pose {
  Mat3<float> turn;
  Point shift;
  SB_INLINE explicit Pose(const float* rows)
      : turn{point_at(rows), point_at(rows + 4), point_at(rows + 8)}, shift{rows[3], rows[7], rows[11]} {}

  template <class T>
  SB_INLINE Vec3<T> to_own_direction(Vec3<T> v) const {
    return spread<T>(turn.x) * v.x + spread<T>(turn.y) * v.y + spread<T>(turn.z) * v.z;
  }
  template <class T>
  SB_INLINE Vec3<T> to_own_point(Vec3<T> point) const { return to_own_direction(point - spread<T>(shift)); }
};

// A point's signed distance from each plane of a hull.
template <class T>
struct Clearances {
  const float* planes;
  T from[kHullPlanes], most;

  SB_INLINE Clearances(const float* caster, Vec3<T> point) : planes(caster + 6), most(filled<T>(-1e30f)) {
    for (int k = 0; k < kHullPlanes; ++k) {
      from[k] = along(k, point) - planes[4 * k + 3];
      most = at_least(from[k], most);
    }
  }
  SB_INLINE Point normal(int k) const { return point_at(planes + 4 * k); }
  SB_INLINE T along(int k, Vec3<T> v) const { return dot(spread<T>(normal(k)), v); }

  // 0 for a point on or in the hull, but not at the rim of its underside. A pixel there shows the body itself,
  // whatever its id, or something in a hollow.
  SB_INLINE T apart(Point up) const {
    const T close = clamped_to(1.5f - most * (1.0f / kSkin), 0.0f, 1.0f);
    if (!any_of(close > 0.0f)) return filled<T>(1.0f);
    T height = filled<T>(1.0f), inset = height;
    for (int k = 0; k < kHullPlanes; ++k) {
      if (dot(normal(k), up) < -kLevel) {
        height = at_most(-from[k], height);
      } else {
        inset = at_most(-from[k], inset);
      }
    }
    return 1.0f - close * clamped_to(at_least(height / kFoot - 0.5f, inset / kFoot), 0.0f, 1.0f);
  }

  // The angle by which a ray clears one plane is gap u + slope, at the distance 1 / u.
  struct Line {
    T gap, slope;
    template <class Condition>
    SB_INLINE void set_where(Condition condition, Line other) {
      gap = condition ? other.gap : gap, slope = condition ? other.slope : slope;
    }
  };

  // The least over u of the greatest of the planes' lines is the angle by which the ray misses the hull. It is
  // found by exchanging pivots. The result is 0 unless `wanted`.
  template <class Condition>
  SB_INLINE T lamp_hidden(Vec3<T> to_lamp, float lamp_radius, float inner_radius, Condition wanted) const {
    const T lift = at_least(1e-4f - most, T{});
    Line lines[kHullPlanes], rising{most + lift, T{}}, falling{T{}, filled<T>(-2.0f)};
    for (int k = 0; k < kHullPlanes; ++k) {
      lines[k] = {from[k] + lift, along(k, to_lamp)};
      rising.slope = from[k] == most ? lines[k].slope : rising.slope;
      falling.set_where(lines[k].slope > falling.slope, lines[k]);
    }
    Condition in_reach = wanted && falling.gap < 0.0f, searching = in_reach;
    T u{}, miss{};
    for (int pivot = 0; pivot < kMostPivots && any_of(searching); ++pivot) {
      u = searching ? (falling.slope - rising.slope) / (rising.gap - falling.gap) : u;
      const T floor = rising.gap * u + rising.slope;
      in_reach = in_reach && !(searching && floor > lamp_radius);
      searching = searching && in_reach;
      if (!any_of(searching)) break;
      Line top = rising;
      T greatest = floor;
      for (int k = 0; k < kHullPlanes; ++k) {
        const T angle = lines[k].gap * u + lines[k].slope;
        top.set_where(angle > greatest, lines[k]);
        greatest = at_least(angle, greatest);
      }
      miss = searching ? greatest : miss;
      searching = searching && greatest >= floor + 1e-3f;
      rising.set_where(top.gap >= 0.0f, top);
      falling.set_where(top.gap < 0.0f, top);
    }
    // A thin caster hides only a strip of the lamp.
    const T far_edge = at_least(miss + 2.0f * inner_radius * u, -miss);
    return in_reach ? share_beyond(miss / lamp_radius) - share_beyond(far_edge / lamp_radius) : T{};
  }

  SB_INLINE T sky_hidden(Point up, float radius) const {
    T gaps[kSkySamples] = {}, hidden{};
    for (int k = 0; k < kHullPlanes; ++k) {
      const float rise = radius * dot(normal(k), up);
      for (int s = 0; s < kSkySamples; ++s) gaps[s] = at_least(from[k] + rise * sky_height(s), gaps[s]);
    }
    for (int s = 0; s < kSkySamples; ++s) {
      const T near = at_least(1.0f - gaps[s] / (radius * sky_height(s)), T{});
      hidden += near * near * (1.0f / kSkySamples);
    }
    return hidden;
  }

  // How fully the lamp lights the surface at the point, where `full_cosine` counts as 1. It is a mean over the near
  // faces that the viewer can see. Rendered depth is a few millimetres off, so the one nearest face would change
  // from pixel to pixel, and along a silhouette it would often be a hidden one.
  SB_INLINE T lit_share(Vec3<T> to_lamp, Vec3<T> to_viewer, float full_cosine) const {
    T sum{}, total = filled<T>(1e-30f);
    for (int k = 0; k < kHullPlanes; ++k) {
      const T gap = (most - from[k]) * (1.0f / kRounding), falloff = 1.0f + gap * gap;
      const T weight = at_least(along(k, to_viewer), T{}) / (falloff * falloff);
      sum += weight * clamped_to(along(k, to_lamp) * (1.0f / full_cosine), 0.0f, 1.0f), total += weight;
    }
    return sum / total;
  }
};

template <class T>
struct Hidden {
  T lamp, sky;
};

struct Casters {
  const float* casters;
  int caster_count;
  const float* poses;  // (bodies, 3, 4): from each body to the frame that the points are in
  // From body 0's origin: the lamp's direction, its angular radius, its RGB share, the sky's, and 1 / its distance.
  const float* light;

  template <class T>
  SB_INLINE Vec3<T> way_to_lamp(Vec3<T> point) const {
    const Pose world(poses);
    const Vec3<T> way = spread<T>(world.turn.times(point_at(light)));
    if (light[10] == 0.0f) return way;
    const Vec3<T> nearer = way - (point - spread<T>(world.shift)) * filled<T>(light[10]);
    return nearer * (1.0f / square_root(at_least(dot(nearer, nearer), filled<T>(1e-12f))));
  }

  // The side of a body that faces away from the lamp is already unlit. A point is seen from the origin if
  // `in_camera_frame`, and otherwise from straight outside its body.
  template <class T, class Condition>
  SB_INLINE T facing(Vec3<T> point, T body, Vec3<T> to_lamp, bool in_camera_frame, Condition wanted) const {
    T sum = filled<T>(1e-12f), total = sum;
    for (const float* caster = casters; caster < casters + caster_count * kCasterFloats; caster += kCasterFloats) {
      const auto own = wanted && body == caster[0];
      if (!any_of(own)) continue;
      const Pose pose(poses + 12 * int(caster[0]));
      const Vec3<T> local = pose.to_own_point(point);
      const Vec3<T> to_viewer =
          in_camera_frame ? pose.to_own_point(Vec3<T>{}) - local : local - spread<T>(point_at(caster + 1));
      const Clearances<T> hull(caster, local);
      const T gap = at_least(hull.most, T{}) * (1.0f / kRounding), falloff = 1.0f + gap * gap;
      const T weight = own ? 1.0f / (falloff * falloff) : T{};
      sum += weight * hull.lit_share(pose.to_own_direction(to_lamp), to_viewer, at_least(light[2], 0.1f));
      total += weight;
    }
    return sum / total;
  }

  // No body shades itself, and only body 0 is shaded from the sky. But where a body meets the ground at z = 0,
  // pixels belong to either by chance, so both are shaded alike. Nothing is hidden from a point of body -1.
  template <class T>
  SB_INLINE Hidden<T> hidden_at(Vec3<T> point, T body, bool in_camera_frame) const {
    const Pose world(poses);
    const Point up = world.turn.times({0.0f, 0.0f, 1.0f});
    const Vec3<T> to_lamp = way_to_lamp(point);
    const T one = filled<T>(1.0f), height = magnitude(world.to_own_point(point).z);
    const T grounded = body == 0.0f ? one : clamped_to(1.5f - height * (1.0f / kFoot), 0.0f, 1.0f);
    Hidden<T> by_all{};
    T by_others{};
    for (const float* caster = casters; caster < casters + caster_count * kCasterFloats; caster += kCasterFloats) {
      const Pose pose(poses + 12 * int(caster[0]));
      const Vec3<T> to_center = spread<T>(pose.turn.times(point_at(caster + 1)) + pose.shift) - point;
      const float radius = caster[4], highest = radius * sky_height(kSkySamples - 1);
      const T along = dot(to_center, to_lamp), reach = radius + light[3] * (along + radius);
      const Vec3<T> from_sky = to_center - spread<T>(up * highest);
      const auto wanted = body >= 0.0f && (body != caster[0] || grounded > 0.0f);
      const auto in_beam = wanted && along > -radius && dot(to_center, to_center) - along * along < reach * reach;
      const auto near = wanted && grounded > 0.0f && dot(from_sky, from_sky) < (radius + highest) * (radius + highest);
      if (!any_of(in_beam || near)) continue;
      const Clearances<T> hull(caster, pose.to_own_point(point));
      const Point own_up = pose.turn.transposed_times(up);
      const T apart = hull.apart(own_up);
      if (any_of(in_beam && apart > 0.0f)) {
        const T lamp = apart * hull.lamp_hidden(pose.to_own_direction(to_lamp), light[3], caster[5], in_beam);
        by_all.lamp += lamp, by_others += body != caster[0] ? lamp : T{};
      }
      if (any_of(near)) by_all.sky += near ? apart * hull.sky_hidden(own_up, radius) : T{};
    }
    T lamp = at_most(by_others, one);
    const auto on_body = lamp > 0.0f && grounded < 1.0f;
    if (any_of(on_body)) lamp *= facing(point, body, to_lamp, in_camera_frame, on_body);
    return {lamp + grounded * (at_most(by_all.lamp, one) - lamp), grounded * at_most(by_all.sky, one)};
  }

  // The gain on stored colors, which are proportional to the square root of the light.
  template <class T>
  SB_INLINE Vec3<T> gain_of(Hidden<T> hidden) const {
    const Vec3<T> lost = spread<T>(point_at(light + 4)) * hidden.lamp + spread<T>(point_at(light + 7)) * hidden.sky;
    return {square_root(at_least(1.0f - lost.x, T{})), square_root(at_least(1.0f - lost.y, T{})),
            square_root(at_least(1.0f - lost.z, T{}))};
  }

  SB_INLINE void write_hidden(Index row, const float* points, const int* bodies, float* hidden) const {
    const Hidden<float> found = hidden_at(point_at(points + 3 * row), float(bodies[row]), false);
    hidden[2 * row] = found.lamp, hidden[2 * row + 1] = found.sky;
  }
};

#define SB_CASTERS_PARAMETERS int count, const float *casters, int caster_count, const float *poses, const float *light
#define SB_CASTERS Casters{casters, caster_count, poses, light}
