// L1 + SSIM and its gradient in one kernel, a block to a square of one color plane, and the depth gradient.
//
// A square's gradient needs SSIM over the square and a window's radius around it, which in turn needs the
// images over twice that radius. Each of the four blurs gives a thread a run of cells along the blur, so that
// it reads each input once and not eleven times. Everything in between stays in shared memory.
#include "../common/loss.h"
#include "launch.cuh"

constexpr int kSide = 32, kMiddle = kSide + 2 * kWindowRadius, kOuter = kMiddle + 2 * kWindowRadius;

// Rows have an odd length, since a warp's threads are often in the same column.
using LossPlanes = float[kMeanCount][kMiddle][kOuter + 1];

// A thread's share of a blur along each of kLines lines of kLength cells.
template <int kLines, int kLength, int kChannels>
struct BlurredRun {
  static constexpr int kRunsPerLine = kThreads / kLines, kCells = (kLength + kRunsPerLine - 1) / kRunsPerLine;
  const int line = threadIdx.x % kLines, first = threadIdx.x / kLines * kCells;
  float sums[kCells][kChannels] = {};

  // read(line, place, values) gives the input, which starts a window's radius before cell 0.
  template <class Read>
  SB_INLINE explicit BlurredRun(Read read) {
    if (first >= kLength) return;
    SB_UNROLL for (int place = 0; place < kCells + kWindow - 1; ++place) {
      float values[kChannels];
      read(line, at_most(first + place, kLength + kWindow - 2), values);
      SB_UNROLL for (int cell = 0; cell < kCells; ++cell) {
        if (place < cell || place - cell >= kWindow) continue;
        SB_UNROLL for (int c = 0; c < kChannels; ++c) sums[cell][c] += window_weight(place - cell) * values[c];
      }
    }
  }

  // Calls use(line, cell, values) between two barriers, so that it may overwrite what was read.
  template <class Use>
  SB_INLINE void hand_over(Use use) const {
    __syncthreads();
    SB_UNROLL for (int cell = 0; cell < kCells; ++cell) {
      if (first + cell < kLength) use(line, first + cell, sums[cell]);
    }
    __syncthreads();
  }
};

template <int kChannels>
SB_INLINE void get(const LossPlanes& planes, int y, int x, float (&values)[kChannels]) {
  SB_UNROLL for (int c = 0; c < kChannels; ++c) values[c] = planes[c][y][x];
}

template <int kChannels>
SB_INLINE void put(LossPlanes& planes, int y, int x, const float (&values)[kChannels]) {
  SB_UNROLL for (int c = 0; c < kChannels; ++c) planes[c][y][x] = values[c];
}

// `losses` has a place for every warp.
SB_KERNEL_FOR(3) color_loss(const float* image, const float* target, int width, int height, float l1_gain, float ssim_gain,
                            float* gradient, float* losses) {
  __shared__ LossPlanes planes;
  const Square<kSide> square(width, height);
  const auto inside = [&](int y, int x) {
    return unsigned(square.top + y) < unsigned(height) && unsigned(square.left + x) < unsigned(width);
  };
  const Index corner = (Index(square.image) * height + square.top) * width + square.left;
  image += corner, target += corner, gradient += corner;
  float loss = 0.0f;

  BlurredRun<kOuter, kMiddle, kMeanCount>([&](int x, int y, float* terms) {
    const int row = y - 2 * kWindowRadius, column = x - 2 * kWindowRadius, at = row * width + column;
    window_terms(inside(row, column) ? image[at] : 0.0f, inside(row, column) ? target[at] : 0.0f, terms);
  }).hand_over([&](int x, int y, const auto& means) { put(planes, y, x, means); });

  BlurredRun<kMiddle, kMiddle, kMeanCount>([&](int y, int x, auto& means) {
    get(planes, y, x, means);
  }).hand_over([&](int y, int x, const auto& means) {
    const int row = y - kWindowRadius, column = x - kWindowRadius;
    float slopes[kSlopeCount];
    const float ssim = ssim_at(means, slopes);
    SB_UNROLL for (int c = 0; c < kSlopeCount; ++c) planes[c][y][x] = inside(row, column) ? slopes[c] : 0.0f;
    if (inside(row, column) && unsigned(row) < kSide && unsigned(column) < kSide) loss += ssim_gain * (1.0f - ssim);
  });

  BlurredRun<kMiddle, kSide, kSlopeCount>([&](int y, int x, auto& slopes) {
    get(planes, y, x, slopes);
  }).hand_over([&](int y, int x, const auto& slopes) { put(planes, y, x, slopes); });

  BlurredRun<kSide, kSide, kSlopeCount>([&](int x, int y, auto& slopes) {
    get(planes, y, x, slopes);
  }).hand_over([&](int x, int y, const auto& slopes) {
    if (!inside(y, x)) return;
    const float drawn = image[y * width + x], wanted = target[y * width + x];
    gradient[y * width + x] = color_gradient(drawn, wanted, slopes, l1_gain, ssim_gain);
    loss += l1_gain * magnitude(drawn - wanted);
  });

  SB_UNROLL for (int partner = kWarp / 2; partner > 0; partner /= 2) loss += __shfl_xor_sync(kAllLanes, loss, partner);
  if (lane_number() == 0) losses[thread_number() / kWarp] = loss;
}

SB_KERNEL depth_gradient(int count, const float* blended_depth, const float* opacity, const float* target, float gain,
                         float knee, float* d_blended_depth, float* d_opacity) {
  if (thread_number() < count) {
    depth_gradient_rows(OneRow{thread_number()}, blended_depth, opacity, target, gain, knee, d_blended_depth, d_opacity);
  }
}
