// Projection and its gradient, a Gaussian to a thread.
#include "../common/project_backward.h"
#include "launch.cuh"

SB_KERNEL project(SB_PROJECTION_PARAMETERS, float* splats) {
  if (thread_number() < count) project_rows(OneRow{thread_number()}, SB_PROJECTION_INPUT, splats);
}

SB_KERNEL project_backward(SB_PROJECTION_PARAMETERS, SB_GRADIENT_PARAMETERS) {
  if (thread_number() < count) {
    project_rows_backward(OneRow{thread_number()}, SB_PROJECTION_INPUT, splats, moments, SB_GRADIENT_OUTPUT);
  }
}
