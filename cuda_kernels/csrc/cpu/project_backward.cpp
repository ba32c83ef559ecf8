// The backward pass of projection, with one Gaussian in each lane. Its input is blend_backward.cpp's moments.
#include "columns.h"
#include "lists.h"

namespace {

// Sums a run's moments over the tiles, in their order, so the result repeats exactly.
void sum_over_tiles(int tiles, const Index* starts, const Index* ends, const float* entry_moments, float* sums) {
  for (int tile = 0; tile < tiles; ++tile) {
    for (Index k = starts[tile]; k < ends[tile]; ++k) {
      const float* moments = entry_moments + k * kSplatFloats;
      float* sum = sums + int(moments[kPlaceInRun]) * kSplatFloats;
      SB_UNROLL for (int first = 0; first < kSplatFloats; first += kLanes) {
        store_lanes(load_lanes(sum + first) + load_lanes(moments + first), sum + first);
      }
    }
  }
}

// `moments` are the group's in the first view, and those of each next view lie `view_stride` floats on.
template <int kRest>
void group_backward(const ProjectionInput& in, const Layout& layout, RowRange rows, const float* splats,
                    const float* moments, Index view_stride, const GradientOutput& out) {
  Group<kRest> group(in, rows);
  const Shape<Lanes> shape = group.read_shape();
  GradientSum<kRest, Lanes> sum{};
  for (int view = 0; view < in.view_count; ++view) {
    Columns<kSplatFloats> m, splat;
    m.read(moments + view * view_stride, {0, kLanes});
    const IntLanes seen = m.values[kWeight] > 0.0f;
    if (!any_of(seen)) continue;
    splat.read(splats, {layout.first_splat(view) + rows.first, kLanes});
    group.read_colors();
    const Placed<Lanes> p = place(ColumnRows(), shape, group.input, view);
    const Vec3<Lanes> d_color =
        add_outline_gradient(p, shape.opacity, splat.values, m.values, in.pinholes + 4 * view, sum);
    shade_backward(ColumnRows(), p, group.input.gaussians.sh_rest, d_color, seen, sum);
  }
  GaussianColumns<kRest> gradients;
  Columns<1> weights, pulls;
  store_gradient(ColumnRows(), shape, sum, {gradients.template arrays<float>(), weights.data(), pulls.data()});
  gradients.write(out.gradients, rows), weights.write(out.weights, rows), pulls.write(out.pulls, rows);
}

}  // namespace

// `moments` are those of the entries.
void project_backward(SB_PROJECTION_PARAMETERS, const Index* cells, const Index* cell_ends, SB_GRADIENT_PARAMETERS) {
  const ProjectionInput in = SB_PROJECTION_INPUT;
  const GradientOutput out = SB_GRADIENT_OUTPUT;
  const Layout layout = SB_LAYOUT;
  const auto backward = for_rest_count(rest_count, [](auto rest) { return &group_backward<decltype(rest)::value>; });
  const Index view_stride = std::min<Index>(kRun, layout.padded_count) * kSplatFloats;
  parallel_for(layout.runs, [&](int run) {
    std::vector<Lanes> storage(view_count * view_stride / kLanes);
    float* sums = reinterpret_cast<float*>(storage.data());
    for (int view = 0; view < view_count; ++view) {
      const Index cell = layout.first_cell(view, run);
      sum_over_tiles(layout.tiles, cells + cell, cell_ends + cell, moments, sums + view * view_stride);
    }
    layout.for_groups(run, [&](Index first, int rows) {
      backward(in, layout, {first, rows}, splats, sums + first % kRun * kSplatFloats, view_stride, out);
    });
  });
}
