// Opaque triangle meshes that move with rigid bodies, drawn over the splats' images with four samples a pixel.
//
// A mesh has levels of detail, and a level has clusters of kClusterSize triangles (meshes.py packs them). Triangles are
// shaded at their corners, and rasterized in homogeneous coordinates, so none is clipped at the near plane.
#pragma once
#include "illumination.h"
#include "splat.h"

// A cluster is (3 corners, kCornerFloats, kClusterSize). A corner has its position, and then three floats that each hold
// three bytes: its normal, its color, and its openness, gloss and material.
constexpr int kClusterSize = 32, kCornerFloats = 6, kClusterFloats = 3 * kCornerFloats * kClusterSize;
constexpr int kSamples = 4;
constexpr float kSampleReach = 0.375f;  // pixels from a pixel's center, along either axis
constexpr float kEdgeSlack = 0.002f;    // pixels by which a triangle is widened, so that rounding leaves no cracks
constexpr float kMostCellPixels = 2.0f; // a level is used if the cells that it was simplified on look no larger
constexpr float kGroundSlack = 0.008f;  // metres by which the background's noisy depth gives way to what stands on it
constexpr float kOneSurface = 0.02f;    // samples whose depths differ by less than this share are averaged

// A rotated grid.
SB_INLINE float sample_u(int sample) { return 0.25f * float(sample) - kSampleReach; }
SB_INLINE float sample_v(int sample) { return 0.25f * float((2 * sample + 1 - sample / 2) % 4) - kSampleReach; }

struct MeshInput {
  int mesh_count;
  const int* meshes;           // (meshes, 3): its body, its first level, and the end of its levels
  const float* mesh_balls;     // (meshes, 4): a center and a radius
  const int* level_starts;     // (levels + 1,): each level's first cluster. A mesh's finest level is first.
  const float* level_cells;    // (levels,), metres
  const float* cluster_balls;  // (clusters, 4)
  const float* clusters;
  const float* light;
  const float* pinholes;
  const float* camera_from_body;
  int view_count, body_count, width, height;
};

#define SB_MESH_PARAMETERS                                                                                        \
  int mesh_count, const int *meshes, const float *mesh_balls, const int *level_starts, const float *level_cells,  \
      const float *cluster_balls, const float *clusters, const float *light, const float *pinholes,               \
      const float *camera_from_body, int view_count, int body_count, int width, int height
#define SB_MESH_INPUT                                                                                  \
  MeshInput {                                                                                          \
    mesh_count, meshes, mesh_balls, level_starts, level_cells, cluster_balls, clusters, light, pinholes, \
        camera_from_body, view_count, body_count, width, height                                        \
  }

// A triangle as one view sees it. Each Vec3 holds a linear function (a, b, c) of the image, a u + b v + c.
template <class T>
struct Triangle {
  T left, top, right, bottom;  // the pixels that it may touch, both ends included
  Vec3<T> edges[3];            // in proportion to the weight of the opposite corner, and positive inside
  Vec3<T> nearness;            // 1 / depth
  T most_nearness;
  Vec3<T> colors[3];           // of each corner, from 0 to 255
};

template <class T>
SB_INLINE Vec3<T> unpack_bytes(T packed) {
  const T upper = round_down(packed * (1.0f / 256.0f)), high = round_down(packed * (1.0f / 65536.0f));
  return Vec3<T>{packed - 256.0f * upper, upper - 256.0f * high, high} * filled<T>(1.0f / 255.0f);
}

// One mesh in the rows from `top` to `bottom` of one view.
struct PosedMesh {
  int body, first_cluster, end_cluster;
  Mat3<float> turn;
  Vec3<float> shift;
  float scale, fx, fy, cx, cy, right, top, bottom;
  Illumination light;

  SB_INLINE PosedMesh(const MeshInput& in, int view, int mesh, int first_row, int last_row) {
    const float *poses = in.camera_from_body + Index(view) * in.body_count * 12, *pinhole = in.pinholes + 4 * view;
    body = in.meshes[3 * mesh];
    const float *pose = poses + 12 * body, *ball = in.mesh_balls + 4 * mesh;
    turn = rotation_at(pose), shift = {pose[3], pose[7], pose[11]}, scale = square_root(dot(turn.x, turn.x));
    fx = pinhole[0], fy = pinhole[1], cx = pinhole[2], cy = pinhole[3];
    right = float(in.width - 1), top = float(first_row), bottom = float(last_row);
    light = Illumination::in_camera(in.light, poses);
    const float nearest = place(vec3_at(ball)).z - scale * ball[3];
    const float most_cell = kMostCellPixels * nearest / (scale * at_least(fx, fy));
    int level = in.meshes[3 * mesh + 1];
    while (level + 1 < in.meshes[3 * mesh + 2] && in.level_cells[level + 1] <= most_cell) ++level;
    first_cluster = in.level_starts[level];
    end_cluster = may_show(ball) ? in.level_starts[level + 1] : first_cluster;
  }

  template <class T>
  SB_INLINE Vec3<T> rotate(Vec3<T> v) const {
    return {dot(spread<T>(turn.x), v), dot(spread<T>(turn.y), v), dot(spread<T>(turn.z), v)};
  }
  template <class T>
  SB_INLINE Vec3<T> place(Vec3<T> point) const { return rotate(point) + spread<T>(shift); }

  SB_INLINE bool may_show(const float* ball) const {
    const Vec3<float> center = place(vec3_at(ball));
    const float radius = scale * ball[3];
    const auto reaches = [&](float focal, float along, float offset) {
      const float inside = focal * along + offset * center.z;
      return inside > 0.0f || inside * inside < radius * radius * (focal * focal + offset * offset);
    };
    return center.z + radius > kNearPlane && reaches(fx, center.x, cx + 1.0f) && reaches(-fx, center.x, right + 1.0f - cx) &&
           reaches(fy, center.y, cy + 1.0f - top) && reaches(-fy, center.y, bottom + 1.0f - cy);
  }

  // Returns whether the triangle faces the camera and may cover a sample. If none of `rows` does, `out` is incomplete.
  template <class Rows, class T = typename Rows::Value>
  SB_INLINE auto set_up(const Rows& rows, const float* cluster, Triangle<T>& out) const {
    const auto field = [&](int corner, int k) { return rows.load(cluster + (corner * kCornerFloats + k) * kClusterSize); };
    Vec3<T> points[3], p[3];  // in the camera's frame, and as (u z, v z, z)
    SB_UNROLL for (int k = 0; k < 3; ++k) {
      const Vec3<T> point = points[k] = place(Vec3<T>{field(k, 0), field(k, 1), field(k, 2)});
      p[k] = {fx * point.x + cx * point.z, fy * point.y + cy * point.z, point.z};
    }
    const Vec3<T> plane = cross(p[2] - p[0], p[1] - p[0]);
    const T volume = dot(plane, p[0]), least_z = at_most(at_most(p[0].z, p[1].z), p[2].z);
    if (!any_of(volume > 0.0f)) return volume > 0.0f;
    bound(p, any_of(least_z < kNearPlane), out);
    const auto shows = volume > 0.0f && out.left <= out.right && out.top <= out.bottom;
    if (!any_of(shows)) return shows;
    out.nearness = plane * (1.0f / volume);
    out.most_nearness = 1.0f / at_least(least_z, filled<T>(0.5f * kNearPlane));
    SB_UNROLL for (int k = 0; k < 3; ++k) {
      const Vec3<T> from = p[(k + 1) % 3];
      Vec3<T>& edge = out.edges[k] = cross(p[(k + 2) % 3] - from, from);
      edge.z += kEdgeSlack * (magnitude(edge.x) + magnitude(edge.y));
      const Vec3<T> normal = normalized(rotate(unpack_bytes(field(k, 3)) - spread<T>({0.5f, 0.5f, 0.5f})));
      const Vec3<T> finish = unpack_bytes(field(k, 5)), to_eye = normalized(Vec3<T>{} - points[k]);
      out.colors[k] = light.shade(normal, to_eye, unpack_bytes(field(k, 4)), finish.x, finish.y) * filled<T>(255.0f);
    }
    return shows;
  }

 private:
  // Finds the box around the part of a triangle that lies beyond the near plane.
  template <class T>
  SB_INLINE void bound(const Vec3<T> (&p)[3], bool may_cross, Triangle<T>& out) const {
    T low_u = filled<T>(1e30f), low_v = low_u, high_u = -low_u, high_v = -low_u;
    const auto include = [&](T u, T v, auto counts) {
      low_u = counts ? at_most(u, low_u) : low_u, high_u = counts ? at_least(u, high_u) : high_u;
      low_v = counts ? at_most(v, low_v) : low_v, high_v = counts ? at_least(v, high_v) : high_v;
    };
    SB_UNROLL for (int k = 0; k < 3; ++k) {
      const Vec3<T> a = p[k], b = p[(k + 1) % 3];
      const T inverse_z = 1.0f / a.z;
      include(a.x * inverse_z, a.y * inverse_z, a.z >= kNearPlane);
      if (!may_cross) continue;
      const Vec3<T> crossing = (a + (b - a) * ((kNearPlane - a.z) / (b.z - a.z))) * filled<T>(1.0f / kNearPlane);
      include(crossing.x, crossing.y, (a.z >= kNearPlane) != (b.z >= kNearPlane));
    }
    constexpr float kMargin = kSampleReach + kEdgeSlack;
    out.left = at_least(-round_down(kMargin - low_u), T{});
    out.top = at_least(-round_down(kMargin - low_v), filled<T>(top));
    out.right = at_most(round_down(high_u + kMargin), filled<T>(right));
    out.bottom = at_most(round_down(high_v + kMargin), filled<T>(bottom));
  }
};

// A triangle at points (u, v) of the image.
template <class T>
struct Fragment {
  T weights[3], nearness;

  SB_INLINE Fragment(const Triangle<float>& triangle, T u, T v) {
    const auto value_of = [&](Vec3<float> line) { return line.x * u + (line.y * v + line.z); };
    SB_UNROLL for (int k = 0; k < 3; ++k) weights[k] = value_of(triangle.edges[k]);
    nearness = at_most(value_of(triangle.nearness), filled<T>(triangle.most_nearness));
  }

  SB_INLINE auto is_nearer_than(T other) const {
    return at_most(at_most(weights[0], weights[1]), weights[2]) > 0.0f && nearness > other && nearness < 1.0f / kNearPlane;
  }

  // From 0.5 to 255.5, so that truncation rounds it.
  SB_INLINE Vec3<T> color(const Triangle<float>& triangle) const {
    Vec3<T> sum{};
    SB_UNROLL for (int k = 0; k < 3; ++k) sum = sum + spread<T>(triangle.colors[k]) * weights[k];
    return sum * (1.0f / (weights[0] + weights[1] + weights[2])) + spread<T>({0.5f, 0.5f, 0.5f});
  }
};

// Draws a pixel's samples over the splats. An empty sample has a nearness of 0. A color is three bytes, red lowest.
// As with splats, the depth and the id are those at which the pixel becomes half opaque.
SB_INLINE void resolve_pixel(const float* nearness, const int* colors, const int* bodies, unsigned char* rgb, float* depth,
                             int* id) {
  const float behind = *depth > 0.0f ? 1.0f / (*depth + (*id == 0 ? kGroundSlack : 0.0f)) : 0.0f;
  const unsigned kept = rgb[0] | rgb[1] << 8 | rgb[2] << 16;
  unsigned red_blue = 0x020002, green = 0x0200;
  float sum = 0.0f, first = 0.0f, second = 0.0f, last = nearness[0];
  SB_UNROLL for (int k = 0; k < kSamples; ++k) {
    const unsigned color = nearness[k] > behind ? colors[k] : kept;
    red_blue += color & 0xFF00FF, green += color & 0xFF00;
    second = at_least(second, at_most(first, nearness[k])), first = at_least(first, nearness[k]);
    sum += nearness[k], last = at_most(last, nearness[k]);
  }
  rgb[0] = (unsigned char)(red_blue >> 2), rgb[1] = (unsigned char)(green >> 10), rgb[2] = (unsigned char)(red_blue >> 18);
  if (!(second > behind)) return;
  *depth = first - last < kOneSurface * first ? float(kSamples) / sum : 1.0f / second;
  int body = 0;
  SB_UNROLL for (int k = 0; k < kSamples; ++k) body = nearness[k] == second ? bodies[k] : body;
  *id = body;
}
