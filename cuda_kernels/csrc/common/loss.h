// The training losses at one pixel, with their gradients.
#pragma once
#include "portable.h"

constexpr int kWindowRadius = 5, kWindow = 2 * kWindowRadius + 1;

// SSIM's window: a Gaussian of standard deviation 1.5 that sums to 1. Outside the image all is 0.
SB_INLINE constexpr float window_weight(int tap) {
  constexpr float kWeights[] = {0.26601172f, 0.21300554f, 0.10936069f, 0.03600077f, 0.00759876f, 0.00102838f};
  return kWeights[tap < kWindowRadius ? kWindowRadius - tap : tap - kWindowRadius];
}

// SSIM of an image x and a target y needs only four local means, since it adds the two variances.
enum WindowMean { kMeanX, kMeanY, kMeanSquares, kMeanProduct, kMeanCount };
// Its derivatives by the three means that depend on x. They are blurred again to give the gradient.
enum SsimSlope { kByX, kBySquares, kByProduct, kSlopeCount };

template <class T>
SB_INLINE void window_terms(T x, T y, T* terms) {
  terms[kMeanX] = x, terms[kMeanY] = y, terms[kMeanSquares] = x * x + y * y, terms[kMeanProduct] = x * y;
}

template <class T>
SB_INLINE T ssim_at(const T* means, T* slopes) {
  constexpr float kC1 = 0.01f * 0.01f, kC2 = 0.03f * 0.03f;
  const T x = means[kMeanX], y = means[kMeanY], squares = x * x + y * y;
  const T brightness = 2.0f * x * y + kC1, covariance = 2.0f * (means[kMeanProduct] - x * y) + kC2;
  const T per_squares = 1.0f / (squares + kC1), per_variance = 1.0f / (means[kMeanSquares] - squares + kC2);
  const T scale = per_squares * per_variance, ssim = brightness * covariance * scale;
  slopes[kByX] = 2.0f * (y * (covariance - brightness) * scale + x * ssim * (per_variance - per_squares));
  slopes[kBySquares] = -ssim * per_variance;
  slopes[kByProduct] = 2.0f * brightness * scale;
  return ssim;
}

template <class T>
SB_INLINE T color_gradient(T x, T y, const T* blurred_slopes, float l1_gain, float ssim_gain) {
  const T d_ssim = blurred_slopes[kByX] + 2.0f * x * blurred_slopes[kBySquares] + y * blurred_slopes[kByProduct];
  return l1_gain * sign_of(x - y) - ssim_gain * d_ssim;
}

// A Huber loss on r = blended depth / target - opacity, which is 0 when the splats lie at the target depth
// however transparent they are. It is quadratic within `knee`. Pixels whose target is 0 do not count.
template <class Rows, class T = typename Rows::Value>
SB_INLINE void depth_gradient_rows(const Rows& rows, const float* blended_depth, const float* opacity,
                                   const float* target, float gain, float knee, float* d_blended_depth,
                                   float* d_opacity) {
  const T measured = rows.load(target);
  const T inverse = measured > 0.0f ? 1.0f / measured : T{};
  const T residual = rows.load(blended_depth) * inverse - rows.load(opacity);
  const T slope = measured > 0.0f ? gain * clamped_to(residual * (1.0f / knee), -1.0f, 1.0f) : T{};
  rows.store(slope * inverse, d_blended_depth);
  rows.store(-slope, d_opacity);
}
