// Adam over the visible Gaussians, a value to a thread.
#include "../common/adam.h"
#include "launch.cuh"

SB_KERNEL adam(SB_ADAM_PARAMETERS) {
  const Index value = thread_number();
  if (value < count && weights[int(value) / width] > 0.0f) SB_ADAM_STEP.apply(OneRow{value});
}
