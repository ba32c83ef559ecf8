// A batch of a tile's splats, prepared for blending. Here a lane is a splat; in blending it is a pixel.
#pragma once
#include "tile.h"

constexpr int kBatch = 32;  // entries. Finished patches are noticed between batches.
constexpr float kFarthest = 1e12f;  // metres. A depth that overflowed would spoil the pixels where its weight is 0.
constexpr float kLog2E = 1.44269504f;
constexpr float kLog2MinAlpha = -7.99435344f;
static_assert(kMinAlpha == 1.0f / 255.0f);

// One view's splats. Gaussians from `count` on are in a second array.
struct SplatSource {
  const float* splats;
  uint32_t count = UINT32_MAX;
  const float* later_splats = nullptr;

  SB_INLINE const float* of(Entry entry) const {
    const bool later = uint32_t(entry) >= count;
    return (later ? later_splats : splats) + Index(uint32_t(entry) - (later ? count : 0)) * kSplatFloats;
  }
};

// With d = pixel - center, log2(alpha) = peak + uu du du + uv du dv + vv dv dv. (u, v) is from the tile's corner.
struct ReadySplat {
  float u, v, peak, uu, uv, vv, red, green, blue, depth, slope_u, slope_v, body;

  // 0 where the splat is too faint or the pixel is finished.
  SB_INLINE Lanes alpha_at(Lanes du, Lanes dv, Lanes transmittance) const {
    const Lanes exponent = du * (uu * du + uv * dv) + (vv * dv * dv + peak);
    const Lanes alpha = at_most(two_to_the(exponent), filled<Lanes>(kMaxAlpha));
    return exponent >= kLog2MinAlpha && transmittance > kMinTransmittance ? alpha : Lanes{};
  }

  SB_INLINE Lanes depth_at(Lanes du, Lanes dv) const { return depth + slope_u * du + slope_v * dv; }
};

class Batch {
 public:
  // Takes the first kBatch of `count` entries, and finds which of the patches `wanted` each touches.
  SB_INLINE void load(const Tile& tile, const SplatSource& source, const Entry* entries, Index count, uint64_t wanted) {
    size = int(std::min<Index>(count, kBatch));
    for (int k = kBatch; k < std::min<Index>(count, 2 * kBatch); ++k) __builtin_prefetch(source.of(entries[k]));
    for (int first = 0; first < size; first += kLanes) {
      constexpr int kSetsInRow = kSplatFloats / kLanes;
      Lanes splat[kSplatFloats];
      SB_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        const float* row = source.of(entries[std::min(first + lane, size - 1)]);
        SB_UNROLL for (int set = 0; set < kSetsInRow; ++set) {
          splat[lane * kSetsInRow + set] = load_lanes(row + set * kLanes);
        }
      }
      rows_to_columns(splat);
      splat[kU] -= float(tile.left), splat[kV] -= float(tile.top);
      if (wanted) find_patches(splat, wanted, first);
      SB_UNROLL for (int field = kDepth; field <= kSlopeV; ++field) {
        splat[field] = clamped_to(splat[field], -kFarthest, kFarthest);
      }
      splat[kReach] = kLog2E * splat[kReach] + kLog2MinAlpha;
      splat[kConicUU] *= -0.5f * kLog2E, splat[kConicUV] *= -kLog2E, splat[kConicVV] *= -0.5f * kLog2E;
      SB_UNROLL for (int field = 0; field < kSplatFloats; ++field) store_lanes(splat[field], fields_[field] + first);
    }
  }

  SB_INLINE uint64_t mask(int k) const { return uint64_t(halves_[1][k]) << 32 | halves_[0][k]; }

  SB_INLINE ReadySplat operator[](int k) const {
    const auto& f = fields_;
    return {f[kU][k],   f[kV][k],     f[kReach][k], f[kConicUU][k], f[kConicUV][k], f[kConicVV][k], f[kRed][k],
            f[kGreen][k], f[kBlue][k], f[kDepth][k], f[kSlopeU][k],  f[kSlopeV][k],  f[kBody][k]};
  }

  int size;

 private:
  // The bits below bit `count`, a whole number from 0 to 8.
  static SB_INLINE IntLanes bits_below(IntLanes count) { return to_int(Lanes((count + 127) << 23)) - 1; }

  // At a height dv the ellipse is a chord, whose middle is at lean * dv. Within a row of patches its right end
  // reaches farthest at the height nearest the ellipse's rightmost point, and its left end likewise.
  SB_INLINE void find_patches(const Lanes* splat, uint64_t wanted, int first) {
    constexpr float kSlack = 0.01f;  // pixels, for rounding
    const Lanes per_uu = 1.0f / splat[kConicUU], per_extent = 1.0f / (splat[kExtentV] + kSlack);
    // Heights are in units of the ellipse's half height, and places along a row in patches.
    const Lanes lean = splat[kConicUV] * per_uu * splat[kExtentV] * (-1.0f / kPatch);
    const Lanes half_chord = square_root(2.0f * splat[kReach] * per_uu) * (1.0f / kPatch);
    const Lanes rightmost = -splat[kConicUV] / splat[kConicVV] * splat[kExtentU] * per_extent;
    const Lanes left_base = (splat[kU] + (1.0f - kSlack)) * (1.0f / kPatch),
                right_base = (splat[kU] + (kPatch + kSlack)) * (1.0f / kPatch);
    const auto chord_at = [](Lanes height) {
      return generous_root(at_least(1.0f - height * height, filled<Lanes>(1e-12f)));
    };
    UnsignedLanes halves[2] = {};
    SB_UNROLL for (int row = 0; row < kPatchesAcross; ++row) {
      if (!(wanted >> row * kPatchesAcross & 255)) continue;
      const Lanes top = (float(row * kPatch) - splat[kV]) * per_extent, bottom = top + (kPatch - 1.0f) * per_extent;
      const Lanes at_left = clamped(-rightmost, top, bottom), at_right = clamped(rightmost, top, bottom);
      const Lanes begin = left_base + lean * at_left - half_chord * chord_at(at_left);
      const Lanes end = right_base + lean * at_right + half_chord * chord_at(at_right);
      const IntLanes bits = bits_below(to_int(clamped_to(end, 0.0f, kPatchesAcross))) &
                            ~bits_below(to_int(clamped_to(begin, 0.0f, kPatchesAcross)));
      halves[row / 4] |= UnsignedLanes(top < 1.0f && bottom > -1.0f ? bits : IntLanes{}) << row % 4 * kPatchesAcross;
    }
    SB_UNROLL for (int half = 0; half < 2; ++half) {
      halves[half] &= unsigned(wanted >> 32 * half);
      std::memcpy(halves_[half] + first, &halves[half], sizeof(UnsignedLanes));
    }
  }

  alignas(Lanes) float fields_[kSplatFloats][kBatch];
  alignas(Lanes) unsigned halves_[2][kBatch];
};
