// Projection of 3D Gaussians to 2D splats: activations, rigid motion, perspective and color.
#pragma once
#include "harmonics.h"
#include "splat.h"

// The arrays of `Gaussians` in gaussians.py, or of their gradients.
template <class Float>
struct GaussianArrays {
  Float *means, *log_scales, *wxyz, *opacity_logits, *sh_dc, *sh_rest;
};

struct ProjectionInput {
  GaussianArrays<const float> gaussians;
  const int* bodies;               // (Gaussians,)
  const float* pinholes;           // (views, 4): fx, fy, cx, cy
  const float* camera_from_body;   // (views, body_count, 3, 4)
  int count, rest_count, view_count, body_count, width, height;
};

// The two back ends' entry points take the same flat arguments, which Python passes in this order.
#define SB_PROJECTION_PARAMETERS                                                                      \
  int count, const float *means, const float *log_scales, const float *wxyz, const float *opacity_logits, \
      const float *sh_dc, const float *sh_rest, const int *bodies, const float *pinholes,             \
      const float *camera_from_body, int rest_count, int view_count, int body_count, int width, int height
#define SB_PROJECTION_INPUT                                                                           \
  ProjectionInput {                                                                                   \
    {means, log_scales, wxyz, opacity_logits, sh_dc, sh_rest}, bodies, pinholes, camera_from_body,    \
        count, rest_count, view_count, body_count, width, height                                      \
  }

// The properties of a Gaussian that do not depend on the view.
template <class T>
struct Shape {
  Vec3<T> mean, axes[3];  // each axis is as long as its standard deviation
  T w;                    // the unit quaternion (w, xyz)
  Vec3<T> xyz;
  T inverse_length;       // of the stored quaternion
  T opacity;
};

template <class Rows, class T = typename Rows::Value>
SB_INLINE Vec3<T> load_vec3(const Rows& rows, const float* array, int width = 3, int column = 0) {
  return {rows.load(array, width, column), rows.load(array, width, column + 1),
          rows.load(array, width, column + 2)};
}

template <class Rows, class T = typename Rows::Value>
SB_INLINE Shape<T> load_shape(const Rows& rows, const GaussianArrays<const float>& gaussians) {
  Shape<T> shape;
  shape.mean = load_vec3(rows, gaussians.means);
  const T raw_w = rows.load(gaussians.wxyz, 4, 0);
  const Vec3<T> raw_xyz = load_vec3(rows, gaussians.wxyz, 4, 1);
  shape.inverse_length = 1.0f / square_root(raw_w * raw_w + dot(raw_xyz, raw_xyz));
  shape.w = raw_w * shape.inverse_length;
  shape.xyz = raw_xyz * shape.inverse_length;
  const T w = shape.w, x = shape.xyz.x, y = shape.xyz.y, z = shape.xyz.z;
  const Vec3<T> halves[3] = {{0.5f - y * y - z * z, x * y + w * z, x * z - w * y},
                             {x * y - w * z, 0.5f - x * x - z * z, y * z + w * x},
                             {x * z + w * y, y * z - w * x, 0.5f - x * x - y * y}};
  SB_UNROLL for (int k = 0; k < 3; ++k) {
    shape.axes[k] = halves[k] * (2.0f * exponential(rows.load(gaussians.log_scales, 3, k)));
  }
  shape.opacity = 1.0f / (1.0f + exponential(-rows.load(gaussians.opacity_logits)));
  return shape;
}

// A Gaussian in a camera's frame, with the projection linearised at its center.
template <class T>
struct Placed {
  Mat3<T> camera_from_body;
  Vec3<T> center, axes[3];
  T inverse_z, ray_x, ray_y;           // ray = center / z
  T held_x, held_y;                    // the ray, clamped to the margin around the image
  Vec3<T> along_u, along_v, along_z;   // how far each of the three axes reaches in u, in v and in depth
};

template <class Rows, class T = typename Rows::Value>
SB_INLINE Placed<T> place(const Rows& rows, const Shape<T>& shape, const ProjectionInput& in, int view) {
  T m[12];
  rows.look_up(in.camera_from_body + Index(view) * in.body_count * 12, in.bodies, m);
  const float* pinhole = in.pinholes + 4 * view;
  const float fx = pinhole[0], fy = pinhole[1], left = -0.5f - pinhole[2], top = -0.5f - pinhole[3];
  Placed<T> p;
  p.camera_from_body = {{m[0], m[1], m[2]}, {m[4], m[5], m[6]}, {m[8], m[9], m[10]}};
  p.center = p.camera_from_body.times(shape.mean) + Vec3<T>{m[3], m[7], m[11]};
  SB_UNROLL for (int k = 0; k < 3; ++k) p.axes[k] = p.camera_from_body.times(shape.axes[k]);
  p.inverse_z = 1.0f / p.center.z;
  p.ray_x = p.center.x * p.inverse_z;
  p.ray_y = p.center.y * p.inverse_z;
  p.held_x = clamped_to(p.ray_x, (left - kFrustumMargin * in.width) / fx,
                        (left + (1.0f + kFrustumMargin) * in.width) / fx);
  p.held_y = clamped_to(p.ray_y, (top - kFrustumMargin * in.height) / fy,
                        (top + (1.0f + kFrustumMargin) * in.height) / fy);
  p.along_z = {p.axes[0].z, p.axes[1].z, p.axes[2].z};
  p.along_u = (Vec3<T>{p.axes[0].x, p.axes[1].x, p.axes[2].x} - p.along_z * p.held_x) * (fx * p.inverse_z);
  p.along_v = (Vec3<T>{p.axes[0].y, p.axes[1].y, p.axes[2].y} - p.along_z * p.held_y) * (fy * p.inverse_z);
  return p;
}

// Harmonics live in the body's frame, so the direction of view is turned into it.
template <int kRest, class Rows, class T = typename Rows::Value>
SB_INLINE Vec3<T> shade(const Rows& rows, const Placed<T>& p, const GaussianArrays<const float>& gaussians) {
  const Vec3<T> d = p.camera_from_body.transposed_times(p.center) * (1.0f / square_root(dot(p.center, p.center)));
  T basis[kMaxRest];
  harmonics<kRest>(d.x, d.y, d.z, basis);
  Vec3<T> sum = load_vec3(rows, gaussians.sh_dc) * filled<T>(kHarmonicDC);
  SB_UNROLL for (int k = 0; k < kRest; ++k) sum = sum + load_vec3(rows, gaussians.sh_rest, 3 * kRest, 3 * k) * basis[k];
  return {clamped_to(sum.x + 0.5f, 0.0f, kBrightest), clamped_to(sum.y + 0.5f, 0.0f, kBrightest),
          clamped_to(sum.z + 0.5f, 0.0f, kBrightest)};
}

// The pixel filter of Mip-Splatting (Yu et al. 2024): a splat is widened by the pixel's area, and its opacity falls
// by the ratio of the two areas. cuda_kernels/pixel_filter.py explains the two corrections to that opacity.
template <class T>
struct Filtered {
  T uu, vv, inverse_determinant;  // of the widened covariance
  Vec3<T> area;                   // as long as the root of the determinant before widening
  T ratio, gain, opacity;

  SB_INLINE Filtered(const Placed<T>& p, T own_opacity) {
    uu = dot(p.along_u, p.along_u) + kFilterVariance, vv = dot(p.along_v, p.along_v) + kFilterVariance;
    // uu vv - uv uv, in a form that does not cancel for a long, thin splat.
    area = cross(p.along_u, p.along_v);
    inverse_determinant = 1.0f / (dot(area, area) + kFilterVariance * (uu + vv - kFilterVariance));
    ratio = square_root(dot(area, area) * inverse_determinant);
    gain = 1.0f + kOverlapGain * own_opacity * own_opacity * (1.0f - ratio);
    opacity = kMinAlpha + (own_opacity - kMinAlpha) * ratio * gain;
  }
};

// Fills in all but color and body. A NaN anywhere fails a comparison and so hides the splat.
template <class T>
SB_INLINE void outline(const Placed<T>& p, T own_opacity, const ProjectionInput& in, int view, T* splat) {
  const float* pinhole = in.pinholes + 4 * view;
  const Filtered<T> filtered(p, own_opacity);
  const T uu = filtered.uu, vv = filtered.vv, inverse_determinant = filtered.inverse_determinant;
  const T opacity = filtered.opacity;
  splat[kConicUU] = vv * inverse_determinant;
  splat[kConicUV] = -dot(p.along_u, p.along_v) * inverse_determinant;
  splat[kConicVV] = uu * inverse_determinant;
  // The Gaussian's expected depth given the pixel: for a flat disc, the disc's own plane.
  const T zu = dot(p.along_z, p.along_u), zv = dot(p.along_z, p.along_v);
  splat[kDepth] = p.center.z;
  splat[kSlopeU] = splat[kConicUU] * zu + splat[kConicUV] * zv;
  splat[kSlopeV] = splat[kConicUV] * zu + splat[kConicVV] * zv;
  splat[kOpacity] = opacity;
  const T reach = logarithm(at_least(opacity * (1.0f / kMinAlpha), filled<T>(1.0f)));
  const T u = splat[kU] = pinhole[0] * p.ray_x + pinhole[2];
  const T v = splat[kV] = pinhole[1] * p.ray_y + pinhole[3];
  const T extent_u = splat[kExtentU] = square_root(2.0f * reach * uu);
  const T extent_v = splat[kExtentV] = square_root(2.0f * reach * vv);
  const auto visible = p.center.z > kNearPlane && inverse_determinant > 0.0f && p.inverse_z > 0.0f &&
                       u + extent_u >= 0.0f && u - extent_u <= float(in.width - 1) &&
                       v + extent_v >= 0.0f && v - extent_v <= float(in.height - 1);
  splat[kReach] = visible ? reach : T{};
}
