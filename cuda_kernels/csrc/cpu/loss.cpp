// L1 + SSIM and its gradient in one sweep down a strip of rows, and the depth gradient.
//
// Rows come kStep at a time. Each is blurred across as it arrives, and kept in a ring until the blur down has used
// it. SSIM runs five rows behind the input, and the gradient five rows behind SSIM.
#include <vector>

#include "kernels.h"

namespace {

constexpr int kStep = 5;  // rows. The blur down shares its loads among them, and is otherwise held up by the cache.
constexpr int kRingRows = kStep + kWindow - 1;
constexpr int kMarginSets = (kWindowRadius + kLanes - 1) / kLanes;

template <class Tap>
SB_INLINE Lanes blurred(const Tap& tap) {
  Lanes sum = window_weight(kWindowRadius) * tap(kWindowRadius);
  SB_UNROLL for (int k = 0; k < kWindowRadius; ++k) sum += window_weight(k) * (tap(k) + tap(kWindow - 1 - k));
  return sum;
}

// Places along a row are counted in sets of lanes.
template <int kChannels>
class RollingBlur {
 public:
  using Rows = Lanes[kStep][kChannels];

  explicit RollingBlur(int sets)
      : sets_(sets), lines_(kStep * kChannels * (sets_ + 2 * kMarginSets)), ring_(kRingRows * sets_ * kChannels) {
    for (int row = 0; row < kRingRows; ++row) rows_[row] = &ring_[row * sets_ * kChannels];
  }

  SB_INLINE void put(int row, int set, const Lanes* values) {
    SB_UNROLL for (int c = 0; c < kChannels; ++c) line(row, c)[set] = values[c];
  }

  // Blurs across the rows that were put, and drops the oldest.
  void advance() {
    std::rotate(rows_, rows_ + kStep, rows_ + kRingRows);
    for (int row = 0; row < kStep; ++row) {
      for (int c = 0; c < kChannels; ++c) {
        const float* from = reinterpret_cast<const float*>(line(row, c)) - kWindowRadius;
        Lanes* to = rows_[kWindow - 1 + row] + c;
        for (int set = 0; set < sets_; ++set) {
          to[set * kChannels] = blurred([=](int k) { return load_lanes(from + set * kLanes + k); });
        }
      }
    }
  }

  // The blurred values of the rows that lie kWindowRadius before the newest.
  SB_INLINE void get(int set, Rows& values) const {
    SB_UNROLL for (int c = 0; c < kChannels; ++c) {
      Lanes column[kRingRows];
      SB_UNROLL for (int row = 0; row < kRingRows; ++row) column[row] = rows_[row][set * kChannels + c];
      SB_UNROLL for (int row = 0; row < kStep; ++row) values[row][c] = blurred([&](int k) { return column[row + k]; });
    }
  }

 private:
  SB_INLINE Lanes* line(int row, int channel) {
    return &lines_[(row * kChannels + channel) * (sets_ + 2 * kMarginSets) + kMarginSets];
  }

  Index sets_;
  std::vector<Lanes> lines_, ring_;
  Lanes* rows_[kRingRows];  // oldest first
};

struct Plane {
  const float *image, *target;
  float* gradient;
  int width, height;

  SB_INLINE IntLanes inside(int x, int y) const { return lane_numbers() < (y >= 0 && y < height ? width - x : 0); }

  SB_INLINE Lanes load(const float* values, int x, int y) const {
    return y < 0 || y >= height ? Lanes{} : load_some(values + Index(y) * width + x, width - x);
  }

  SB_INLINE void store_gradient(Lanes values, int x, int y) const {
    float* to = gradient + Index(y) * width + x;
    if (x + kLanes <= width) return store_lanes(values, to);
    for (int lane = 0; lane < width - x; ++lane) to[lane] = values[lane];
  }
};

class Strip {
 public:
  Strip(const Plane& plane, int top, int bottom, float l1_gain, float ssim_gain)
      : plane_(plane), top_(top), bottom_(bottom), l1_gain_(l1_gain), ssim_gain_(ssim_gain) {}

  // Fills in the gradient, and returns the loss.
  float sweep() {
    static_assert(2 * kWindowRadius % kStep == 0, "each stage starts on a whole step");
    Lanes loss{};
    for (int y = top_ - 2 * kWindowRadius; y < bottom_ + 2 * kWindowRadius; y += kStep) {
      take_input(y);
      if (y >= top_) loss += find_slopes(y - kWindowRadius);
      if (y >= top_ + 2 * kWindowRadius) loss += write_gradient(y - 2 * kWindowRadius);
    }
    float total = 0.0f;
    for (int lane = 0; lane < kLanes; ++lane) total += loss[lane];
    return total;
  }

 private:
  void take_input(int y) {
    for (int row = 0; row < kStep; ++row) {
      for (int set = 0; set < sets_; ++set) {
        Lanes terms[kMeanCount];
        window_terms(plane_.load(plane_.image, set * kLanes, y + row),
                     plane_.load(plane_.target, set * kLanes, y + row), terms);
        means_.put(row, set, terms);
      }
    }
    means_.advance();
  }

  // Returns SSIM's share of the loss.
  Lanes find_slopes(int y) {
    Lanes loss{};
    for (int set = 0; set < sets_; ++set) {
      RollingBlur<kMeanCount>::Rows means;
      means_.get(set, means);
      SB_UNROLL for (int row = 0; row < kStep; ++row) {
        Lanes slopes[kSlopeCount];
        const Lanes ssim = ssim_at(means[row], slopes);
        const IntLanes inside = plane_.inside(set * kLanes, y + row);
        if (y + row >= top_ && y + row < bottom_) loss += inside ? 1.0f - ssim : Lanes{};
        SB_UNROLL for (Lanes& slope : slopes) slope = inside ? slope : Lanes{};
        slopes_.put(row, set, slopes);
      }
    }
    slopes_.advance();
    return ssim_gain_ * loss;
  }

  // Returns L1's share of the loss.
  Lanes write_gradient(int y) {
    Lanes loss{};
    for (int set = 0; set < sets_; ++set) {
      RollingBlur<kSlopeCount>::Rows slopes;
      slopes_.get(set, slopes);
      SB_UNROLL for (int row = 0; row < kStep; ++row) {
        if (y + row >= bottom_) break;
        const int x = set * kLanes;
        const Lanes image = plane_.load(plane_.image, x, y + row), target = plane_.load(plane_.target, x, y + row);
        plane_.store_gradient(color_gradient(image, target, slopes[row], l1_gain_, ssim_gain_), x, y + row);
        loss += magnitude(image - target);
      }
    }
    return l1_gain_ * loss;
  }

  const Plane plane_;
  const int top_, bottom_, sets_ = (plane_.width + kLanes - 1) / kLanes;
  const float l1_gain_, ssim_gain_;
  RollingBlur<kMeanCount> means_{sets_};
  RollingBlur<kSlopeCount> slopes_{sets_};
};

}  // namespace

void color_loss(const float* image, const float* target, int planes, int width, int height, float l1_gain,
                float ssim_gain, float* gradient, float* losses) {
  const int strips = (height + kLossStrip - 1) / kLossStrip;
  parallel_for(planes * strips, [&](int task) {
    const Index offset = Index(task / strips) * width * height;
    const int top = task % strips * kLossStrip;
    const Plane plane{image + offset, target + offset, gradient + offset, width, height};
    losses[task] = Strip(plane, top, std::min(height, top + kLossStrip), l1_gain, ssim_gain).sweep();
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
