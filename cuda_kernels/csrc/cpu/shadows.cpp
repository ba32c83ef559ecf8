// Soft shadows, a point or a node of the lattice at a time.
#include "kernels.h"

namespace {
constexpr Index kGrain = 256;
}

void hidden_light(SB_CASTERS_PARAMETERS, const float* points, const int* bodies, float* hidden) {
  parallel_ranges(count, kGrain, [&, scene = SB_CASTERS](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) scene.write_hidden(row, points, bodies, hidden);
  });
}

void shade_lattice(SB_SHADED_PARAMETERS, float* gains) {
  parallel_ranges(count, kGrain, [&](int begin, int end) {
    const ShadedImages images = SB_SHADED;
    for (int node = begin; node < end; ++node) images.write_node(node, gains);
  });
}

void shade_cells(SB_SHADED_PARAMETERS, const float* gains, unsigned char* rgb) {
  parallel_ranges(count, kGrain, [&](int begin, int end) {
    const ShadedImages images = SB_SHADED;
    for (int node = begin; node < end; ++node) images.shade_cell(node, gains, rgb);
  });
}
