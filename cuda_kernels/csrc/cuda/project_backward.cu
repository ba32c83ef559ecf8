// The backward pass of projection, from splat moments to parameter gradients, with one thread for each Gaussian.
#include "../common/project_backward.h"
#include "staging.cuh"
#include "tiles.cuh"

struct alignas(16) Moments {
  float values[kSplatFloats];
};

// `rest` holds the warp's higher harmonics, and at the end their gradients.
template <int kRest>
SB_INLINE void gaussian_backward(const ProjectionInput& in, const Footprint* footprints, const Moments* moments,
                                 GradientOutput out, float* rest) {
  const Index gaussian = thread_number(), first = gaussian - lane_number();
  const StagedRow row{{at_most(gaussian, Index(in.count - 1))}};
  const Shape<float> shape = load_shape(row, in.gaussians);
  GradientSum<kRest, float> sum{};
  bool fetched = false;
  for (int view = 0; view < in.view_count; ++view) {
    const Index at = Index(view) * in.count + row.index;
    const Moments m = moments[at];
    const bool seen = gaussian < in.count && m.values[kWeight] > 0.0f;
    if (!__any_sync(kAllLanes, seen)) continue;
    if (!fetched) for_staged<3 * kRest>(first, in.count, [&](Index from, int to) { rest[to] = in.gaussians.sh_rest[from]; });
    fetched = true;
    if (!seen) continue;
    float splat[kSplatFloats];
    Footprint(footprints[at]).unpack(splat);
    const Placed<float> p = place(row, shape, in, view);
    const Vec3<float> d_color = add_outline_gradient(p, shape.opacity, splat, m.values, in.pinholes + 4 * view, sum);
    shade_backward(row, p, rest, d_color, true, sum);
  }
  float* const d_sh_rest = out.gradients.sh_rest;
  out.gradients.sh_rest = rest;
  if (gaussian < in.count) store_gradient(row, shape, sum, out);
  for_staged<3 * kRest>(first, in.count, [&](Index to, int from) { d_sh_rest[to] = rest[from]; });
}

SB_KERNEL_FOR(2) project_backward(SB_PROJECTION_PARAMETERS, SB_GRADIENT_PARAMETERS) {
  __shared__ Staging staging;
  if (thread_number() - lane_number() >= count) return;
  with_rest_count(rest_count, [&](auto rests) {
    gaussian_backward<decltype(rests)::value>(SB_PROJECTION_INPUT, reinterpret_cast<const Footprint*>(splats),
                                              reinterpret_cast<const Moments*>(moments), SB_GRADIENT_OUTPUT, staging.mine());
  });
}
