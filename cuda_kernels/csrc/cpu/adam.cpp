// Adam over the visible Gaussians. Their values are taken kLanes at a time, whichever Gaussians they belong to.
#include "kernels.h"

namespace {

// Lanes of which only the visible ones are written.
struct VisibleRows : LaneRows {
  IntLanes visible;
  SB_INLINE void store(Lanes values, float* array) const { LaneRows::store(visible ? values : load(array), array); }
};

constexpr Index kGrain = 2048;  // Gaussians

void update_rows(const AdamStep& step, int width, const float* weights, Index gaussian, Index end) {
  // kLanes Gaussians fill exactly `width` sets of lanes.
  for (; gaussian + kLanes <= end; gaussian += kLanes) {
    const int visible = int(bits_of(load_lanes(weights + gaussian) > 0.0f));
    for (int set = 0; visible && set < width; ++set) {
      const IntLanes owners = to_int((to_float(set * kLanes + lane_numbers()) + 0.5f) * (1.0f / width));
      step.apply(VisibleRows{{gaussian * width + set * kLanes}, (visible >> owners & 1) != 0});
    }
  }
  for (Index value = gaussian * width; value < end * width; ++value) {
    if (weights[value / width] > 0.0f) step.apply(OneRow{value});
  }
}

}  // namespace

void adam(SB_ADAM_PARAMETERS) {
  parallel_ranges(count, kGrain, [&](Index first, Index end) {
    const auto update = [&](const AdamStep& step, int width) { update_rows(step, width, weights, first, end); };
    SB_FOR_ADAM_ARRAYS(update);
  });
}
