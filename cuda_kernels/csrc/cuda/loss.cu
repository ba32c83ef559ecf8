// L1 + SSIM and its gradient in one kernel, a block to a tile of one colour plane, and the depth gradient.
//
// A tile's gradient needs SSIM over the tile and a window's radius around it, which in turn needs the images
// over twice that radius. Everything in between stays in shared memory.
#include "../common/loss.h"
#include "launch.cuh"

constexpr int kMiddle = kTile + 2 * kWindowRadius, kOuter = kMiddle + 2 * kWindowRadius;

struct LossTile {
  float image[kOuter][kOuter], target[kOuter][kOuter];
  float across[kMeanCount][kOuter][kMiddle];  // rows blurred across: first the means, later the slopes
  float slopes[kSlopeCount][kMiddle][kMiddle];
};

// Shares a grid of cells among the block's threads, and waits until all are done.
template <class Work>
SB_INLINE void for_cells(int rows, int columns, Work work) {
  for (int cell = threadIdx.x; cell < rows * columns; cell += kThreads) work(cell / columns, cell % columns);
  __syncthreads();
}

template <int kChannels>
SB_INLINE void blur_down(const LossTile& shared, int y, int x, float (&sums)[kChannels]) {
  SB_UNROLL for (int c = 0; c < kChannels; ++c) {
    sums[c] = 0.0f;
    SB_UNROLL for (int tap = 0; tap < kWindow; ++tap) sums[c] += window_weight(tap) * shared.across[c][y + tap][x];
  }
}

// `losses` has a place for every warp.
SB_KERNEL color_loss(const float* image, const float* target, int width, int height, float l1_gain, float ssim_gain,
                     float* gradient, float* losses) {
  __shared__ LossTile shared;
  const Tile tile(width, height);
  const auto inside = [&](int y, int x) {
    return unsigned(tile.top + y) < unsigned(height) && unsigned(tile.left + x) < unsigned(width);
  };
  const auto at = [&](int y, int x) { return (Index(tile.image) * height + tile.top + y) * width + tile.left + x; };
  float loss = 0.0f;

  for_cells(kOuter, kOuter, [&](int y, int x) {
    const int row = y - 2 * kWindowRadius, column = x - 2 * kWindowRadius;
    shared.image[y][x] = inside(row, column) ? image[at(row, column)] : 0.0f;
    shared.target[y][x] = inside(row, column) ? target[at(row, column)] : 0.0f;
  });
  for_cells(kOuter, kMiddle, [&](int y, int x) {
    float sums[kMeanCount] = {}, terms[kMeanCount];
    SB_UNROLL for (int tap = 0; tap < kWindow; ++tap) {
      window_terms(shared.image[y][x + tap], shared.target[y][x + tap], terms);
      SB_UNROLL for (int c = 0; c < kMeanCount; ++c) sums[c] += window_weight(tap) * terms[c];
    }
    SB_UNROLL for (int c = 0; c < kMeanCount; ++c) shared.across[c][y][x] = sums[c];
  });
  for_cells(kMiddle, kMiddle, [&](int y, int x) {
    const int row = y - kWindowRadius, column = x - kWindowRadius;
    float means[kMeanCount], slopes[kSlopeCount];
    blur_down(shared, y, x, means);
    const float ssim = ssim_at(means, slopes);
    SB_UNROLL for (int c = 0; c < kSlopeCount; ++c) shared.slopes[c][y][x] = inside(row, column) ? slopes[c] : 0.0f;
    if (inside(row, column) && unsigned(row) < kTile && unsigned(column) < kTile) loss += ssim_gain * (1.0f - ssim);
  });
  for_cells(kMiddle, kTile, [&](int y, int x) {
    SB_UNROLL for (int c = 0; c < kSlopeCount; ++c) {
      float sum = 0.0f;
      SB_UNROLL for (int tap = 0; tap < kWindow; ++tap) sum += window_weight(tap) * shared.slopes[c][y][x + tap];
      shared.across[c][y][x] = sum;
    }
  });

  const int y = threadIdx.x / kTile, x = threadIdx.x % kTile;
  if (inside(y, x)) {
    float slopes[kSlopeCount];
    blur_down(shared, y, x, slopes);
    const float drawn = shared.image[y + 2 * kWindowRadius][x + 2 * kWindowRadius];
    const float wanted = shared.target[y + 2 * kWindowRadius][x + 2 * kWindowRadius];
    gradient[at(y, x)] = color_gradient(drawn, wanted, slopes, l1_gain, ssim_gain);
    loss += l1_gain * magnitude(drawn - wanted);
  }
  SB_UNROLL for (int partner = kWarp / 2; partner > 0; partner /= 2) loss += __shfl_xor_sync(kAllLanes, loss, partner);
  if (threadIdx.x % kWarp == 0) losses[thread_number() / kWarp] = loss;
}

SB_KERNEL depth_gradient(int count, const float* blended_depth, const float* opacity, const float* target, float gain,
                         float knee, float* d_blended_depth, float* d_opacity) {
  if (thread_number() < count) {
    depth_gradient_rows(OneRow{thread_number()}, blended_depth, opacity, target, gain, knee, d_blended_depth, d_opacity);
  }
}
