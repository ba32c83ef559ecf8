// Shadows on rendered images. They are computed on a lattice of every kShadeStep-th pixel, and interpolated within
// each surface. A node of the lattice also stands for the cell of pixels below it and to its right.
#pragma once
#include "shadows.h"

constexpr int kShadeStep = 4;
constexpr float kSameSurface = 0.08f;  // a share of depth
constexpr float kRoughness = 0.015f;   // metres by which the depth of one surface of splats may vary at close range
constexpr float kUnnoticed = 0.005f;   // a loss of gain of about one 8-bit step

struct Node {
  int view, column, row;
};

// The last pixel that was computed by itself, or -1. It serves the nearby pixels of its surface.
struct ExtraNode {
  Index pixel = -1;
  Point gain{};
};

struct ShadedImages {
  Casters first_view;
  int body_count;
  const float* pinholes;
  const float* depth;
  const int* ids;
  int width, height;

  SB_INLINE int across() const { return (width - 1) / kShadeStep + 2; }
  SB_INLINE int down() const { return (height - 1) / kShadeStep + 2; }
  SB_INLINE Node node_at(int number) const {
    return {number / (across() * down()), number % across(), number / across() % down()};
  }
  SB_INLINE Index number_of(Node node) const { return (Index(node.view) * down() + node.row) * across() + node.column; }
  // A place outside the image stands for the nearest pixel.
  SB_INLINE Index pixel(int view, int x, int y) const {
    return (Index(view) * height + clamped(y, 0, height - 1)) * width + clamped(x, 0, width - 1);
  }

  template <class T>
  SB_INLINE Vec3<T> compute_gain(int view, T x, T y, T z, T body) const {
    const float* camera = pinholes + 4 * view;
    Casters posed = first_view;
    posed.poses += Index(view) * body_count * 12;
    const Vec3<T> point = {(x - camera[2]) / camera[0] * z, (y - camera[3]) / camera[1] * z, z};
    return posed.gain_of(posed.hidden_at(point, z > 0.0f ? body : filled<T>(-1.0f), true));
  }

  SB_INLINE Point compute_gain(int view, int x, int y) const {
    x = at_most(x, width - 1), y = at_most(y, height - 1);
    return compute_gain(view, float(x), float(y), depth[pixel(view, x, y)], float(ids[pixel(view, x, y)]));
  }

  SB_INLINE bool on_same_surface(Index at, Index other) const {
    return (ids[other] == ids[at]) & (magnitude(depth[other] - depth[at]) <= at_least(kSameSurface * depth[at], kRoughness));
  }

  // From the corners of the pixel's cell that lie on its surface. Without any, from `extra`.
  SB_INLINE Point interpolate_gain(int view, int x, int y, const float* gains, ExtraNode& extra) const {
    const int column = x / kShadeStep, row = y / kShadeStep;
    const float u = float(x % kShadeStep) / kShadeStep, v = float(y % kShadeStep) / kShadeStep;
    const Index at = pixel(view, x, y);
    Point sum = {0.0f, 0.0f, 0.0f};
    float total = 0.0f;
    SB_UNROLL for (int c = 0; c < 4; ++c) {
      const Node corner{view, column + (c & 1), row + (c >> 1)};
      const bool same = on_same_surface(at, pixel(view, corner.column * kShadeStep, corner.row * kShadeStep));
      const float weight = same ? (c & 1 ? u : 1.0f - u) * (c >> 1 ? v : 1.0f - v) + 1e-4f : 0.0f;
      sum = sum + point_at(gains + 3 * number_of(corner)) * weight, total += weight;
    }
    if (total > 0.0f) return sum * (1.0f / total);
    if (extra.pixel < 0 || !on_same_surface(at, extra.pixel)) extra = {at, compute_gain(view, x, y)};
    return extra.gain;
  }

  // A pixel on a silhouette has part of its color from the surface beside it, about a quarter for each side that it
  // shares with it. If that surface is in deeper shadow, so is that part, or the pixel would be a bright dot.
  // Brighter neighbors count only for a speck, or a crisp silhouette would get a bright rim.
  SB_INLINE Point blend_gains(int view, int x, int y, const float* gains, ExtraNode& extra) const {
    const Index at = pixel(view, x, y);
    const bool others[4] = {x + 1 < width && !on_same_surface(at, at + 1), x > 0 && !on_same_surface(at, at - 1),
                            y + 1 < height && !on_same_surface(at, at + width), y > 0 && !on_same_surface(at, at - width)};
    const Point own = interpolate_gain(view, x, y, gains, extra);
    Point blended = own;
    const int sides = others[0] + others[1] + others[2] + others[3];
    const float most = sides >= 3 ? 1.0f : 0.0f;
    for (int side = 0; sides > 0 && side < 4; ++side) {
      if (!others[side]) continue;
      const int other_x = x + (side == 0) - (side == 1), other_y = y + (side == 2) - (side == 3);
      const Point step = interpolate_gain(view, other_x, other_y, gains, extra) - own;
      blended = blended + Point{at_most(step.x, most), at_most(step.y, most), at_most(step.z, most)} * 0.25f;
    }
    return blended;
  }

  // Whether the cell's corners and the nodes around them are all lit.
  SB_INLINE bool is_lit_around(Node node, const float* gains) const {
    const int first = at_least(node.column - 1, 0), last = at_most(node.column + 2, across() - 1);
    for (int row = at_least(node.row - 1, 0); row <= at_most(node.row + 2, down() - 1); ++row) {
      const float* values = gains + 3 * number_of({node.view, first, row});
      float sum = 0.0f;
      SB_UNROLL for (int k = 0; k < 4; ++k) {
        const Point gain = point_at(values + 3 * at_most(k, last - first));
        sum += gain.x + gain.y + gain.z;
      }
      if (sum < 12.0f - kUnnoticed) return false;
    }
    return true;
  }

  // Whether a body shows between the cell's corners and on none of them, as a table does between two fingers.
  SB_INLINE bool shows_unsampled_body(int view, int left, int top) const {
    if (width < kShadeStep) return true;
    int corners[4], unsampled[kShadeStep] = {}, total = 0;
    SB_UNROLL for (int c = 0; c < 4; ++c) corners[c] = ids[pixel(view, left + (c & 1) * kShadeStep, top + (c >> 1) * kShadeStep)];
    for (int y = top; y < top + kShadeStep; ++y) {
      const int* row = ids + pixel(view, at_most(left, width - kShadeStep), y);
      SB_VECTORIZE for (int x = 0; x < kShadeStep; ++x) {
        unsampled[x] |= (row[x] != corners[0]) & (row[x] != corners[1]) & (row[x] != corners[2]) & (row[x] != corners[3]);
      }
    }
    for (int x = 0; x < kShadeStep; ++x) total |= unsampled[x];
    return total != 0;
  }

  // Whether a whole cell and the pixels around it show one surface. The window's width suits SIMD instructions.
  SB_INLINE bool is_plain(int view, int left, int top) const {
    constexpr int kWindow = 2 * kShadeStep;
    if (width < kWindow || left + kShadeStep > width || top + kShadeStep > height) return false;
    const Index first = pixel(view, left, top);
    const int start = clamped(left - 1, 0, width - kWindow);
    int differing[kWindow] = {}, total = 0;
    for (int y = top - 1; y <= top + kShadeStep; ++y) {
      const Index row = pixel(view, start, y);
      SB_VECTORIZE for (int x = 0; x < kWindow; ++x) differing[x] |= !on_same_surface(first, row + x);
    }
    for (int x = 0; x < kWindow; ++x) total |= differing[x] & (start + x <= left + kShadeStep);
    return total == 0;
  }

  static SB_INLINE void darken(unsigned char& value, float gain) { value = (unsigned char)(int(float(value) * gain + 0.5f)); }

  SB_INLINE void shade_plain_cell(Node node, const float* gains, unsigned char* first) const {
    constexpr int kValues = 3 * kShadeStep;
    const float *above = gains + 3 * number_of(node), *below = above + 3 * across();
    float gain[kValues], rise[kValues];
    SB_UNROLL for (int k = 0; k < kValues; ++k) {
      const float u = float(k / 3) / kShadeStep;
      gain[k] = above[k % 3] + (above[3 + k % 3] - above[k % 3]) * u;
      rise[k] = (below[k % 3] + (below[3 + k % 3] - below[k % 3]) * u - gain[k]) / kShadeStep;
    }
    for (int y = 0; y < kShadeStep; ++y, first += 3 * width) {
      SB_VECTORIZE for (int k = 0; k < kValues; ++k) darken(first[k], gain[k] + rise[k] * float(y));
    }
  }

  SB_INLINE void shade_cell(Node node, const float* gains, unsigned char* rgb) const {
    const int view = node.view, left = node.column * kShadeStep, top = node.row * kShadeStep;
    if (left >= width || top >= height) return;
    if (is_lit_around(node, gains) && !shows_unsampled_body(view, left, top)) return;
    if (is_plain(view, left, top)) return shade_plain_cell(node, gains, rgb + 3 * pixel(view, left, top));
    ExtraNode extra;
    for (int y = top; y < at_most(top + kShadeStep, height); ++y) {
      for (int x = left; x < at_most(left + kShadeStep, width); ++x) {
        const Point gain = blend_gains(view, x, y, gains, extra);
        unsigned char* const color = rgb + 3 * pixel(view, x, y);
        darken(color[0], gain.x), darken(color[1], gain.y), darken(color[2], gain.z);
      }
    }
  }
};

#define SB_SHADED_PARAMETERS \
  SB_CASTERS_PARAMETERS, int body_count, const float *pinholes, const float *depth, const int *ids, int width, int height
#define SB_SHADED ShadedImages{SB_CASTERS, body_count, pinholes, depth, ids, width, height}
