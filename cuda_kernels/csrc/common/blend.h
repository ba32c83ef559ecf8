// One splat over one pixel, front to back, and the backward pass in the same order.
//
// Images are planar: colour is (views, 3, height, width), and the others are (views, height, width).
#pragma once
#include "splat.h"

template <class T>
struct Pixel {
  T transmittance, red, green, blue, blended_depth, depth, body;
};

template <class T>
struct PixelGradient {
  T transmittance;
  T behind;  // the gradients times the outputs, less the share of the splats passed so far
  T d_red, d_green, d_blue, d_depth, d_opacity;
};

// 0 where the splat is too faint or the pixel is finished.
template <class T>
SB_INLINE T alpha_at(const float* splat, T du, T dv, T transmittance) {
  const T power = power_at(splat, du, dv);
  const T alpha = at_most(splat[kOpacity] * exponential(-power), filled<T>(kMaxAlpha));
  return power <= splat[kReach] && transmittance > kMinTransmittance ? alpha : T{};
}

template <class T>
SB_INLINE T depth_at(const float* splat, T du, T dv) {
  return splat[kDepth] + splat[kSlopeU] * du + splat[kSlopeV] * dv;
}

template <class T>
SB_INLINE void blend_splat(const float* splat, T u, T v, Pixel<T>& pixel) {
  const T du = u - splat[kU], dv = v - splat[kV], before = pixel.transmittance;
  const T weight = alpha_at(splat, du, dv, before) * before, depth = depth_at(splat, du, dv);
  pixel.transmittance = before - weight;
  pixel.red += weight * splat[kRed];
  pixel.green += weight * splat[kGreen];
  pixel.blue += weight * splat[kBlue];
  pixel.blended_depth += weight * depth;
  // The last splat to write these is the one that takes the pixel to half opaque.
  pixel.depth = before > 0.5f ? depth : pixel.depth;
  pixel.body = before > 0.5f ? filled<T>(splat[kBody]) : pixel.body;
}

template <class T>
SB_INLINE void blend_splat_backward(const float* splat, T u, T v, PixelGradient<T>& pixel, T* moments) {
  const T du = u - splat[kU], dv = v - splat[kV];
  const T alpha = alpha_at(splat, du, dv, pixel.transmittance), weight = alpha * pixel.transmittance;
  const T own = weight * (pixel.d_opacity + pixel.d_red * splat[kRed] + pixel.d_green * splat[kGreen] +
                          pixel.d_blue * splat[kBlue] + pixel.d_depth * depth_at(splat, du, dv));
  pixel.transmittance -= weight;
  pixel.behind -= own;
  // More alpha adds to the splat's own share and dims all that lies behind it.
  const T q = alpha < kMaxAlpha ? own - pixel.behind * alpha / (1.0f - alpha) : T{};
  const T qu = q * du, qv = q * dv, wg = weight * pixel.d_depth;
  moments[kQ] += q, moments[kQU] += qu, moments[kQV] += qv;
  moments[kQUU] += qu * du, moments[kQUV] += qu * dv, moments[kQVV] += qv * dv;
  moments[kWRed] += weight * pixel.d_red;
  moments[kWGreen] += weight * pixel.d_green;
  moments[kWBlue] += weight * pixel.d_blue;
  moments[kWG] += wg, moments[kWGU] += wg * du, moments[kWGV] += wg * dv;
  moments[kWeight] += weight, moments[kPull] += magnitude(q);
}

// Where pixel (u, v) of a view lies in a one-channel image, and in the red plane of a colour image.
struct PixelIndex {
  Index plane, grey, red;
  SB_INLINE PixelIndex(int view, int u, int v, int width, int height)
      : plane(Index(width) * height), grey(view * plane + Index(v) * width + u), red(grey + 2 * view * plane) {}
};

struct Images {
  float *color, *opacity, *blended_depth, *depth;
  int* ids;

  SB_INLINE void write(PixelIndex at, const Pixel<float>& pixel, Vec3<float> background) const {
    const bool solid = pixel.transmittance <= 0.5f;
    color[at.red] = pixel.red + pixel.transmittance * background.x;
    color[at.red + at.plane] = pixel.green + pixel.transmittance * background.y;
    color[at.red + 2 * at.plane] = pixel.blue + pixel.transmittance * background.z;
    opacity[at.grey] = 1.0f - pixel.transmittance;
    blended_depth[at.grey] = pixel.blended_depth;
    depth[at.grey] = solid ? at_least(pixel.depth, kNearPlane) : 0.0f;
    ids[at.grey] = solid ? int(pixel.body) : 0;
  }
};

struct ImageGradients {
  const float *color, *opacity, *blended_depth, *d_color, *d_opacity, *d_blended_depth;

  SB_INLINE PixelGradient<float> read(PixelIndex at) const {
    const Index green = at.red + at.plane, blue = green + at.plane;
    const float total = color[at.red] * d_color[at.red] + color[green] * d_color[green] +
                        color[blue] * d_color[blue] + opacity[at.grey] * d_opacity[at.grey] +
                        blended_depth[at.grey] * d_blended_depth[at.grey];
    return {1.0f, total, d_color[at.red], d_color[green], d_color[blue], d_blended_depth[at.grey], d_opacity[at.grey]};
  }
};

#define SB_IMAGE_PARAMETERS \
  float red, float green, float blue, float *color, float *opacity, float *blended_depth, float *depth, int *ids
#define SB_IMAGE_GRADIENT_PARAMETERS                                                          \
  const float *color, const float *opacity, const float *blended_depth, const float *d_color, \
      const float *d_opacity, const float *d_blended_depth
