// The backward pass of projection: from a Gaussian's splat moments to its parameter gradients, summed over views.
#pragma once
#include "project.h"

struct GradientOutput {
  GaussianArrays<float> gradients;
  float *weights, *pulls;  // (Gaussians,): the moments kWeight and kPull
};

#define SB_GRADIENT_PARAMETERS                                                                        \
  const float *splats, const float *moments, float *d_means, float *d_log_scales, float *d_wxyz,      \
      float *d_opacity_logits, float *d_sh_dc, float *d_sh_rest, float *weights, float *pulls
#define SB_GRADIENT_OUTPUT \
  GradientOutput { {d_means, d_log_scales, d_wxyz, d_opacity_logits, d_sh_dc, d_sh_rest}, weights, pulls }

// The gradient with respect to a Gaussian's center and axes, in the camera's frame, and its opacity.
template <class T>
struct PlacedGradient {
  Vec3<T> center, axes[3];
  T opacity;
};

template <class T>
SB_INLINE PlacedGradient<T> outline_backward(const Placed<T>& p, T opacity, const T* splat, const T* m,
                                             const float* pinhole) {
  const Filtered<T> f(p, opacity);
  const T d_filtered = m[kQ] / f.opacity, above = opacity - kMinAlpha;
  const T d_opacity = d_filtered * f.ratio * (f.gain + above * (2.0f * kOverlapGain) * opacity * (1.0f - f.ratio));
  const T d_log_ratio = d_filtered * above * f.ratio * (f.gain - kOverlapGain * opacity * opacity * f.ratio);
  const Vec3<T> d_area = f.area * (d_log_ratio / at_least(dot(f.area, f.area), filled<T>(1e-30f)));

  const T a = splat[kConicUU], b = splat[kConicUV], c = splat[kConicVV];
  const T slope_u = splat[kSlopeU], slope_v = splat[kSlopeV];
  // With K the conic and Q the second moments, dL/dcovariance is K Q K / 2, less the parts through the slope
  // and through the ratio of areas.
  const T d_zu = a * m[kWGU] + b * m[kWGV], d_zv = b * m[kWGU] + c * m[kWGV];
  const T kq00 = a * m[kQUU] + b * m[kQUV], kq01 = a * m[kQUV] + b * m[kQVV];
  const T kq10 = b * m[kQUU] + c * m[kQUV], kq11 = b * m[kQUV] + c * m[kQVV];
  const T twice_d_uu = kq00 * a + kq01 * b - 2.0f * d_zu * slope_u - d_log_ratio * a;
  const T twice_d_uv = kq00 * b + kq01 * c - d_zu * slope_v - d_zv * slope_u - d_log_ratio * b;
  const T twice_d_vv = kq10 * b + kq11 * c - 2.0f * d_zv * slope_v - d_log_ratio * c;
  const Vec3<T> d_along_u = p.along_u * twice_d_uu + p.along_v * twice_d_uv + p.along_z * d_zu + cross(p.along_v, d_area);
  const Vec3<T> d_along_v = p.along_u * twice_d_uv + p.along_v * twice_d_vv + p.along_z * d_zv + cross(d_area, p.along_u);
  const Vec3<T> d_x = d_along_u * (pinhole[0] * p.inverse_z), d_y = d_along_v * (pinhole[1] * p.inverse_z);
  const Vec3<T> d_z = p.along_u * d_zu + p.along_v * d_zv - d_x * p.held_x - d_y * p.held_y;

  const T d_u = a * m[kQU] + b * m[kQV] - slope_u * m[kWG], d_v = b * m[kQU] + c * m[kQV] - slope_v * m[kWG];
  const T d_ray_x = pinhole[0] * d_u - (p.held_x == p.ray_x ? dot(d_x, p.along_z) : T{});
  const T d_ray_y = pinhole[1] * d_v - (p.held_y == p.ray_y ? dot(d_y, p.along_z) : T{});
  const T shrinking = d_ray_x * p.ray_x + d_ray_y * p.ray_y + dot(d_along_u, p.along_u) + dot(d_along_v, p.along_v);
  return {{d_ray_x * p.inverse_z, d_ray_y * p.inverse_z, m[kWG] - shrinking * p.inverse_z},
          {{d_x.x, d_y.x, d_z.x}, {d_x.y, d_y.y, d_z.y}, {d_x.z, d_y.z, d_z.z}},
          d_opacity};
}

template <int kRest, class T>
struct GradientSum {
  Vec3<T> mean, torque, dc, rest[kRest + 1];  // one spare, since an array cannot be empty
  T log_scales[3], opacity, weight, pull;
};

template <class T, class Condition>
SB_INLINE void add_where(Condition condition, Vec3<T>& sum, Vec3<T> term) {
  sum = sum + Vec3<T>{condition ? term.x : T{}, condition ? term.y : T{}, condition ? term.z : T{}};
}

template <int kRest, class Rows, class Condition, class T = typename Rows::Value>
SB_INLINE void shade_backward(const Rows& rows, const Placed<T>& p, const float* sh_rest, Vec3<T> d_color,
                              Condition seen, GradientSum<kRest, T>& sum) {
  add_where(seen, sum.dc, d_color * filled<T>(kHarmonicDC));
  if constexpr (kRest > 0) {
    const T inverse_distance = 1.0f / square_root(dot(p.center, p.center)), one = filled<T>(1.0f);
    const Vec3<T> d = p.camera_from_body.transposed_times(p.center) * inverse_distance;
    Dual<T> basis[kMaxRest];
    harmonics<kRest>(Dual<T>{d.x, {one, T{}, T{}}}, Dual<T>{d.y, {T{}, one, T{}}}, Dual<T>{d.z, {T{}, T{}, one}}, basis);
    Vec3<T> d_direction{};
    SB_UNROLL for (int k = 0; k < kRest; ++k) {
      add_where(seen, sum.rest[k], d_color * basis[k].value);
      d_direction = d_direction + basis[k].slope * dot(d_color, load_vec3(rows, sh_rest, 3 * kRest, 3 * k));
    }
    add_where(seen, sum.mean, (d_direction - d * dot(d, d_direction)) * inverse_distance);
  }
}

template <class Rows, class T = typename Rows::Value>
SB_INLINE void store_vec3(const Rows& rows, Vec3<T> v, float* array, int width = 3, int column = 0) {
  rows.store(v.x, array, width, column);
  rows.store(v.y, array, width, column + 1);
  rows.store(v.z, array, width, column + 2);
}

template <int kRest, class Rows, class T = typename Rows::Value>
SB_INLINE void store_gradient(const Rows& rows, const Shape<T>& shape, const GradientSum<kRest, T>& sum,
                              const GradientOutput& out) {
  const auto seen = sum.weight > 0.0f;
  // A torque t on the unit quaternion q is the gradient 2 (0, t) q.
  const T gain = 2.0f * shape.inverse_length;
  Vec3<T> d_xyz{};
  add_where(seen, d_xyz, (sum.torque * shape.w + cross(sum.torque, shape.xyz)) * gain);
  rows.store(seen ? -dot(sum.torque, shape.xyz) * gain : T{}, out.gradients.wxyz, 4, 0);
  store_vec3(rows, d_xyz, out.gradients.wxyz, 4, 1);
  store_vec3(rows, sum.mean, out.gradients.means);
  rows.store_row(sum.log_scales, out.gradients.log_scales);
  rows.store(seen ? sum.opacity * shape.opacity * (1.0f - shape.opacity) : T{}, out.gradients.opacity_logits);
  store_vec3(rows, sum.dc, out.gradients.sh_dc);
  SB_UNROLL for (int k = 0; k < kRest; ++k) store_vec3(rows, sum.rest[k], out.gradients.sh_rest, 3 * kRest, 3 * k);
  rows.store(sum.weight, out.weights);
  rows.store(sum.pull, out.pulls);
}

// Adds all but the color's share of one view's moments `m`, and returns the gradient of the splat's color.
template <int kRest, class T>
SB_INLINE Vec3<T> add_outline_gradient(const Placed<T>& p, T opacity, const T* splat, const T* m,
                                       const float* pinhole, GradientSum<kRest, T>& sum) {
  const auto seen = m[kWeight] > 0.0f;
  const PlacedGradient<T> d = outline_backward(p, opacity, splat, m, pinhole);
  add_where(seen, sum.mean, p.camera_from_body.transposed_times(d.center));
  Vec3<T> torque{};
  SB_UNROLL for (int k = 0; k < 3; ++k) {
    sum.log_scales[k] += seen ? dot(d.axes[k], p.axes[k]) : T{};
    torque = torque + cross(p.axes[k], d.axes[k]);
  }
  add_where(seen, sum.torque, p.camera_from_body.transposed_times(torque));
  sum.opacity += seen ? d.opacity : T{}, sum.weight += m[kWeight], sum.pull += m[kPull];
  return {splat[kRed] > 0.0f ? m[kWRed] : T{}, splat[kGreen] > 0.0f ? m[kWGreen] : T{},
          splat[kBlue] > 0.0f ? m[kWBlue] : T{}};
}
