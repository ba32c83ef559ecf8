// Adam over the visible Gaussians. It is bound by memory, so a thread starts all its loads before it uses one.
#include "../common/adam.h"
#include "launch.cuh"

constexpr int kValuesPerThread = 4;

SB_KERNEL adam(SB_ADAM_PARAMETERS) {
  const unsigned start = blockIdx.x * kThreads * kValuesPerThread + threadIdx.x;
  bool seen[kValuesPerThread];
  float value[kValuesPerThread], first[kValuesPerThread], second[kValuesPerThread], gradient[kValuesPerThread];
  SB_UNROLL for (int k = 0; k < kValuesPerThread; ++k) {
    const unsigned at = start + k * kThreads;
    seen[k] = at < unsigned(count) && weights[at / width] > 0.0f;
  }
  SB_UNROLL for (int k = 0; k < kValuesPerThread; ++k) {
    const unsigned at = start + k * kThreads;
    if (seen[k]) value[k] = values[at], first[k] = first_moments[at], second[k] = second_moments[at], gradient[k] = gradients[at];
  }
  SB_UNROLL for (int k = 0; k < kValuesPerThread; ++k) {
    const unsigned at = start + k * kThreads;
    if (!seen[k]) continue;
    AdamStep{value, first, second, gradient, step_size, beta1, beta2, epsilon}.apply(OneRow{k});
    values[at] = value[k], first_moments[at] = first[k], second_moments[at] = second[k];
  }
}
