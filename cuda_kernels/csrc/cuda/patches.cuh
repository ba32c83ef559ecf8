// How a warp walks its tile's list, a thread to a pixel of its patch.
//
// Warps never wait for each other. Each picks out the entries that touch its own patch, and once it has 32,
// its lanes fetch one footprint each and restate it around the patch's center.
#pragma once
#include "tiles.cuh"

constexpr float kLog2MinAlpha = -7.99435344f;
static_assert(kMinAlpha == 1.0f / 255.0f);

// Lanes run down the patch's columns.
struct Patch {
  int view, u, v;
  float center_u, center_v;
  float x, y;    // of the pixel, from that center
  bool inside;   // the image
  Index plane, gray, red;  // the size of an image, and the pixel's place in one channel and in planar color

  SB_INLINE Patch(int width, int height) {
    const Square<kTile> tile(width, height);
    const int left = tile.left + warp_number() % kPatchesAcross * kPatchWidth;
    const int top = tile.top + warp_number() / kPatchesAcross * kPatchHeight;
    view = tile.image, u = left + lane_number() / kPatchHeight, v = top + lane_number() % kPatchHeight;
    center_u = left + 0.5f * (kPatchWidth - 1), center_v = top + 0.5f * (kPatchHeight - 1);
    x = u - center_u, y = v - center_v, inside = u < width && v < height;
    plane = Index(width) * height, gray = view * plane + Index(v) * width + u, red = gray + 2 * view * plane;
  }
};

// A footprint as polynomials in the pixel's (x, y): log2(alpha), and the depth.
struct alignas(16) LocalSplat {
  float constant, by_x, by_y, by_xx, by_xy, by_yy, red, green, blue, depth, depth_by_x, depth_by_y;

  static SB_INLINE LocalSplat of(const Footprint& f, const Patch& patch) {
    const float du = patch.center_u - f.u, dv = patch.center_v - f.v;
    return {f.log_opacity + du * (f.uu * du + f.uv * dv) + f.vv * dv * dv, 2.0f * f.uu * du + f.uv * dv,
            2.0f * f.vv * dv + f.uv * du, f.uu, f.uv, f.vv, f.red, f.green, f.blue,
            f.depth + f.slope_u * du + f.slope_v * dv, f.slope_u, f.slope_v};
  }

  // 0 where the splat is too faint or the pixel is finished.
  SB_INLINE float alpha_at(const Patch& p, float transmittance) const {
    const float level = constant + p.x * (by_x + p.x * by_xx + p.y * by_xy) + p.y * (by_y + p.y * by_yy);
    const float alpha = fminf(exp2f(level), kMaxAlpha);
    return level >= kLog2MinAlpha && transmittance > kMinTransmittance ? alpha : 0.0f;
  }

  SB_INLINE float depth_at(const Patch& p) const { return depth + depth_by_x * p.x + depth_by_y * p.y; }
};

// A warp's own shared memory. Splats past the batch's size are transparent, so loops can be unrolled.
struct Batch {
  LocalSplat splats[kWarp];
  int numbers[2 * kWarp];  // of the batch's Gaussians, and then of those that wait for the next
};

// Calls draw(size of the batch) front to back, until the list ends or `transmittance` says that all is drawn.
// fetch(number) gives a Gaussian's footprint.
template <class Fetch, class Draw>
SB_INLINE void for_batches(List list, const Patch& patch, const float& transmittance, Batch& batch, Fetch fetch, Draw draw) {
  const int lane = lane_number();
  const auto entries_from = [&](int first) { return first + lane < list.length ? list.entries[first + lane] : Entry(0); };
  Entry ahead = entries_from(0);
  for (int next = 0, waiting = 0; __any_sync(kAllLanes, transmittance > kMinTransmittance);) {
    while (waiting < kWarp && next < list.length) {
      const Entry entry = ahead;
      ahead = entries_from(next += kWarp);
      const bool touching = unsigned(entry) >> warp_number() & 1;
      const unsigned lanes = __ballot_sync(kAllLanes, touching);
      if (touching) batch.numbers[waiting + rank_among(lanes)] = number_in(entry);
      waiting += __popc(lanes);
    }
    if (waiting == 0) break;
    const int size = at_most(waiting, kWarp);
    __syncwarp();
    batch.splats[lane] = lane < size ? LocalSplat::of(fetch(batch.numbers[lane]), patch) : LocalSplat{2 * kLog2MinAlpha};
    __syncwarp();
    draw(size);
    __syncwarp();
    waiting -= size;
    if (lane < waiting) batch.numbers[lane] = batch.numbers[kWarp + lane];
    __syncwarp();
  }
}
