// Adam over the visible Gaussians. A warp takes the values of 32 Gaussians in address order.
// It is bound by memory, so a thread starts several loads before it uses one.
#include "../common/adam.h"
#include "launch.cuh"

constexpr int kInFlight = 4;

// `visible` has a bit for each Gaussian from `first_gaussian`.
SB_INLINE void update_rows(const AdamStep& step, int width, Index first_gaussian, unsigned visible) {
  const Index start = first_gaussian * width + lane_number();
  for (int set = 0; set < width; set += kInFlight) {
    bool seen[kInFlight];
    float value[kInFlight], first[kInFlight], second[kInFlight], gradient[kInFlight];
    SB_UNROLL for (int k = 0; k < kInFlight; ++k) {
      const int offset = (set + k) * kWarp;
      seen[k] = set + k < width && visible >> int((offset + lane_number() + 0.5f) * (1.0f / width)) & 1;
      if (!seen[k]) continue;
      value[k] = step.values[start + offset], gradient[k] = step.gradients[start + offset];
      first[k] = step.first_moments[start + offset], second[k] = step.second_moments[start + offset];
    }
    SB_UNROLL for (int k = 0; k < kInFlight; ++k) {
      if (!seen[k]) continue;
      const Index at = start + (set + k) * kWarp;
      AdamStep{value, first, second, gradient, step.step_size, step.beta1, step.beta2, step.epsilon}.apply(OneRow{k});
      step.values[at] = value[k], step.first_moments[at] = first[k], step.second_moments[at] = second[k];
    }
  }
}

SB_KERNEL adam(SB_ADAM_PARAMETERS) {
  const Index gaussian = thread_number();
  const unsigned visible = __ballot_sync(kAllLanes, gaussian < count && weights[gaussian] > 0.0f);
  const auto update = [&](const AdamStep& step, int width) { update_rows(step, width, gaussian - lane_number(), visible); };
  if (visible) SB_FOR_ADAM_ARRAYS(update);
}
