// The data that the rasterizer's kernels pass to each other.
//
// An image is cut into tiles, one to a block, and a tile into patches, one to a warp. `project` leaves a
// footprint for each Gaussian that a view sees, (views, Gaussians), and an entry in the list of each tile
// that it touches. All the lists share one array: tile t's list is the lengths[t] entries before ends[t].
#pragma once
#include "../common/splat.h"
#include "launch.cuh"

constexpr int kTile = 16, kPatchWidth = 8, kPatchHeight = 4, kPatchesAcross = kTile / kPatchWidth;
constexpr float kLog2E = 1.44269504f;

// With (du, dv) = pixel - center, log2(alpha) = log_opacity + uu du du + uv du dv + vv dv dv.
struct alignas(16) Footprint {
  float u, v, uu, uv, vv, log_opacity, red, green, blue, depth, slope_u, slope_v;

  static SB_INLINE Footprint of(const float* splat, Vec3<float> color) {
    return {splat[kU], splat[kV], -0.5f * kLog2E * splat[kConicUU], -kLog2E * splat[kConicUV],
            -0.5f * kLog2E * splat[kConicVV], log2f(splat[kOpacity]), color.x, color.y, color.z,
            splat[kDepth], splat[kSlopeU], splat[kSlopeV]};
  }

  // The fields that the backward pass reads.
  SB_INLINE void unpack(float* splat) const {
    splat[kConicUU] = uu * (-2.0f / kLog2E), splat[kConicUV] = uv * (-1.0f / kLog2E);
    splat[kConicVV] = vv * (-2.0f / kLog2E), splat[kSlopeU] = slope_u, splat[kSlopeV] = slope_v;
    splat[kRed] = red, splat[kGreen] = green, splat[kBlue] = blue;
  }
};

// From the top: 28 bits of depth, 28 of the Gaussian's number, and one for each patch that it touches.
// No two in a list are equal, so sorting them gives one order, however the atomics filled the list.
using Entry = unsigned long long;
constexpr int kNumberBits = 28, kPatchBits = kWarps;

// Positive floats sort as their bits do. These keep all their precision from 2^-7 to 2^25 metres.
SB_INLINE Entry entry_of(float depth, int number, unsigned patches) {
  constexpr unsigned kNearest = (127u - 7) << 23, kDepths = 1u << (64 - kNumberBits - kPatchBits);
  static_assert(kNearPlane >= 1.0f / (1 << 7));
  const Entry order = at_most(__float_as_uint(depth) - kNearest, kDepths - 2);
  return (order << kNumberBits | number) << kPatchBits | patches;
}

SB_INLINE int number_in(Entry entry) { return int(entry >> kPatchBits) & ((1 << kNumberBits) - 1); }

struct List {
  const Entry* entries;
  int length;

  static SB_INLINE List of(int tile, const Index* ends, const int* lengths, const Entry* entries) {
    return {entries + (ends[tile] - lengths[tile]), lengths[tile]};
  }
};

#define SB_LIST_PARAMETERS const Index *ends, const int *lengths, const Entry *entries
