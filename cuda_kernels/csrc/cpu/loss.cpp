// L1 + SSIM and its gradient in one sweep down a strip of rows, and the depth gradient.
//
// Each row is blurred across as it arrives, and kept in a ring until the blur down has used it. SSIM runs
// five rows behind the input, and the gradient five rows behind SSIM.
#include <vector>

#include "kernels.h"

namespace {

template <int kChannels>
class RollingBlur {
 public:
  explicit RollingBlur(int padded_width)
      : width_(padded_width), line_(kChannels * (width_ + kWindow)), ring_(kWindow * kChannels * width_) {}

  void put(int x, const Lanes* values) {
    SB_UNROLL for (int c = 0; c < kChannels; ++c) store_lanes(values[c], &line_[c * (width_ + kWindow) + kWindowRadius + x]);
  }

  // Blurs the row that was put, and drops the oldest.
  void advance() {
    float* newest = &ring_[next_ * kChannels * width_];
    for (int c = 0; c < kChannels; ++c) {
      const float* line = &line_[c * (width_ + kWindow)];
      for (int x = 0; x < width_; x += kLanes) {
        store_lanes(weighted([&](int tap) { return line + x + tap; }), newest + c * width_ + x);
      }
    }
    next_ = (next_ + 1) % kWindow;
    for (int tap = 0; tap < kWindow; ++tap) rows_[tap] = &ring_[(next_ + tap) % kWindow * kChannels * width_];
  }

  // The blurred values kWindowRadius rows before the newest.
  SB_INLINE void get(int x, Lanes* values) const {
    SB_UNROLL for (int c = 0; c < kChannels; ++c) values[c] = weighted([&](int tap) { return rows_[tap] + c * width_ + x; });
  }

 private:
  template <class Address>
  static SB_INLINE Lanes weighted(const Address& address) {
    Lanes sum = window_weight(kWindowRadius) * load_lanes(address(kWindowRadius));
    SB_UNROLL for (int tap = 0; tap < kWindowRadius; ++tap) {
      sum += window_weight(tap) * (load_lanes(address(tap)) + load_lanes(address(kWindow - 1 - tap)));
    }
    return sum;
  }

  int width_, next_ = 0;
  std::vector<float> line_, ring_;
  const float* rows_[kWindow] = {};
};

struct Plane {
  const float *image, *target;
  float* gradient;
  int width, height;

  SB_INLINE IntLanes inside(int x, int y) const { return lane_numbers() < (y >= 0 && y < height ? width - x : 0); }

  SB_INLINE Lanes load(const float* values, int x, int y) const {
    if (y < 0 || y >= height) return Lanes{};
    const float* from = values + Index(y) * width + x;
    if (x + kLanes <= width) return load_lanes(from);
    float padded[kLanes] = {};
    std::copy(from, from + width - x, padded);
    return load_lanes(padded);
  }

  SB_INLINE void store_gradient(Lanes values, int x, int y) const {
    float* to = gradient + Index(y) * width + x;
    if (x + kLanes <= width) return store_lanes(values, to);
    for (int lane = 0; lane < width - x; ++lane) to[lane] = values[lane];
  }
};

float strip_loss(const Plane& plane, int top, int bottom, float l1_gain, float ssim_gain) {
  const int padded_width = (plane.width + kLanes - 1) / kLanes * kLanes;
  RollingBlur<kMeanCount> means(padded_width);
  RollingBlur<kSlopeCount> slopes(padded_width);
  Lanes loss{}, mean[kMeanCount], slope[kSlopeCount];
  for (int y = top - 2 * kWindowRadius; y < bottom + 2 * kWindowRadius; ++y) {
    for (int x = 0; x < plane.width; x += kLanes) {
      window_terms(plane.load(plane.image, x, y), plane.load(plane.target, x, y), mean);
      means.put(x, mean);
    }
    means.advance();
    const int ssim_row = y - kWindowRadius, gradient_row = ssim_row - kWindowRadius;
    if (y < top) continue;
    for (int x = 0; x < plane.width; x += kLanes) {
      means.get(x, mean);
      const Lanes ssim = ssim_at(mean, slope);
      const IntLanes inside = plane.inside(x, ssim_row);
      if (ssim_row >= top && ssim_row < bottom) loss += inside ? ssim_gain * (1.0f - ssim) : Lanes{};
      for (Lanes& value : slope) value = inside ? value : Lanes{};
      slopes.put(x, slope);
    }
    slopes.advance();
    if (gradient_row < top) continue;
    for (int x = 0; x < plane.width; x += kLanes) {
      const Lanes image = plane.load(plane.image, x, gradient_row), target = plane.load(plane.target, x, gradient_row);
      slopes.get(x, slope);
      plane.store_gradient(color_gradient(image, target, slope, l1_gain, ssim_gain), x, gradient_row);
      loss += l1_gain * magnitude(image - target);
    }
  }
  float total = 0.0f;
  for (int lane = 0; lane < kLanes; ++lane) total += loss[lane];
  return total;
}

}  // namespace

void color_loss(const float* image, const float* target, int planes, int width, int height, float l1_gain,
                float ssim_gain, float* gradient, float* losses) {
  const int strips = (height + kLossStrip - 1) / kLossStrip;
  parallel_for(planes * strips, [&](int task) {
    const Index offset = Index(task / strips) * width * height;
    const int top = task % strips * kLossStrip;
    losses[task] = strip_loss({image + offset, target + offset, gradient + offset, width, height}, top,
                              std::min(height, top + kLossStrip), l1_gain, ssim_gain);
  });
}

void depth_gradient(int count, const float* blended_depth, const float* opacity, const float* target, float gain,
                    float knee, float* d_blended_depth, float* d_opacity) {
  parallel_ranges(count, 1 << 16, [&](Index begin, Index end) {
    for_rows(begin, end, [&](auto rows) {
      depth_gradient_rows(rows, blended_depth, opacity, target, gain, knee, d_blended_depth, d_opacity);
    });
  });
}
