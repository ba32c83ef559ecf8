// A Gaussian as one view sees it, and the constants that define the image.
//
// Splats are stored as (views, Gaussians, kSplatFloats) floats, and their moments in the same shape.
#pragma once
#include "portable.h"

constexpr float kNearPlane = 0.01f;          // metres; half the closest distance that a wrist camera needs
constexpr float kFilterVariance = 0.1f;      // pixels squared: the Gaussian that stands for a pixel's area
constexpr float kOverlapGain = 0.6f;         // a splat of opacity o absorbs as one of o (1 + 0.6 o^2) does spread thin
constexpr float kFrustumMargin = 0.15f;      // of the image's size; the projection is linearised inside it
constexpr float kMinAlpha = 1.0f / 255.0f;   // fainter than this, a splat does not touch a pixel
constexpr float kMaxAlpha = 0.99f;           // keeps 1 / (1 - alpha) finite in the backward pass
constexpr float kMinTransmittance = 1e-3f;   // a pixel is finished: the rest is a quarter of an 8-bit step
constexpr float kBrightest = 1e4f;           // an infinite color times a weight of 0 would spoil other pixels

constexpr int kSplatFloats = 16;

enum SplatField {
  kReach,                            // the largest power at which alpha >= kMinAlpha; 0 if not visible
  kU, kV,                            // center, in pixels
  kExtentU, kExtentV,                // half the size of the box around that ellipse
  kDepth, kSlopeU, kSlopeV,          // depth at a pixel = depth + slope . (pixel - center)
  kConicUU, kConicUV, kConicVV,      // inverse of the covariance in the image
  kOpacity, kRed, kGreen, kBlue, kBody
};

// Sums over a splat's pixels, from which the gradient of its Gaussian follows. With d = pixel - center,
// q = alpha dL/dalpha, w the blending weight and g = dL/d(blended depth):
enum Moment {
  kQ, kQU, kQV, kQUU, kQUV, kQVV,    // q, q d, q d d'
  kWRed, kWGreen, kWBlue,            // w dL/dcolor
  kWG, kWGU, kWGV,                   // w g, w g d
  kWeight,                           // w: the splat's total blending weight
  kPull,                             // |q|: the densification score
  kMomentCount
};

// alpha = opacity * exp(-power)
template <class T>
SB_INLINE T power_at(const float* splat, T du, T dv) {
  return du * (0.5f * splat[kConicUU] * du + splat[kConicUV] * dv) + 0.5f * splat[kConicVV] * dv * dv;
}

// Whether the splat touches the box of pixels from (left, top) to (right, bottom), exactly. The power is
// convex, so its least value lies on one of the two lines through the box's point nearest the center.
template <class T>
SB_INLINE auto touches(const float* splat, T left, T top, T right, T bottom) {
  const T u0 = left - splat[kU], u1 = right - splat[kU], v0 = top - splat[kV], v1 = bottom - splat[kV];
  const T near_u = clamped(T{}, u0, u1), near_v = clamped(T{}, v0, v1);
  const T best_v = clamped(near_u * (-splat[kConicUV] / splat[kConicVV]), v0, v1);
  const T best_u = clamped(near_v * (-splat[kConicUV] / splat[kConicUU]), u0, u1);
  return at_most(power_at(splat, near_u, best_v), power_at(splat, best_u, near_v)) <= splat[kReach];
}

// The tiles under a visible splat's box, both ends included.
struct TileRange {
  int left, top, right, bottom;
};

template <int kTile>
SB_INLINE TileRange tiles_under(const float* splat, int width, int height) {
  const float last_u = float(width - 1), last_v = float(height - 1);
  return {int(clamped_to(splat[kU] - splat[kExtentU] + 0.999f, 0.0f, last_u)) / kTile,
          int(clamped_to(splat[kV] - splat[kExtentV] + 0.999f, 0.0f, last_v)) / kTile,
          int(clamped_to(splat[kU] + splat[kExtentU], 0.0f, last_u)) / kTile,
          int(clamped_to(splat[kV] + splat[kExtentV], 0.0f, last_v)) / kTile};
}
