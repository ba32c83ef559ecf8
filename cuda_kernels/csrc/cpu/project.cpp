// Projection and its gradient, a Gaussian to a lane.
#include "kernels.h"

constexpr Index kGrain = 2048;

void project(SB_PROJECTION_PARAMETERS, float* splats) {
  const ProjectionInput input = SB_PROJECTION_INPUT;
  parallel_ranges(count, kGrain, [&](Index begin, Index end) {
    for_rows(begin, end, [&](auto rows) { project_rows(rows, input, splats); });
  });
}

void project_backward(SB_PROJECTION_PARAMETERS, SB_GRADIENT_PARAMETERS) {
  const ProjectionInput input = SB_PROJECTION_INPUT;
  const GradientOutput output = SB_GRADIENT_OUTPUT;
  parallel_ranges(count, kGrain, [&](Index begin, Index end) {
    for_rows(begin, end, [&](auto rows) { project_rows_backward(rows, input, splats, moments, output); });
  });
}
