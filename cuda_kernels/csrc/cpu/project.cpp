// Projection, with one Gaussian in each SIMD lane. It also counts each tile's entries (lists.h).
#include <atomic>

#include "columns.h"
#include "lists.h"

namespace {

// Whether every Gaussian is certain to be hidden, judging each as a ball as wide as its longest axis.
SB_INLINE bool all_outside(const ProjectionInput& in, int view) {
  constexpr float kMostReach = 5.6f;  // above log(1 / kMinAlpha), by more than any rounding
  const ColumnRows rows;
  const Vec3<Lanes> log_scales = load_vec3(rows, in.gaussians.log_scales);
  const Lanes radius = exponential(at_least(at_least(log_scales.x, log_scales.y), log_scales.z)), none{};
  Shape<Lanes> ball;  // `place` reads no more than this
  ball.mean = load_vec3(rows, in.gaussians.means);
  ball.axes[0] = {radius, none, none}, ball.axes[1] = {none, radius, none}, ball.axes[2] = {none, none, radius};
  const Placed<Lanes> p = place(rows, ball, in, view);
  const auto beyond = [](Lanes center, Vec3<Lanes> along, int side) {
    const Lanes gap = at_least(-center, center - float(side - 1)) - 1.0f;
    return bits_of(gap > 0.0f) & bits_of(gap * gap > 2.0f * kMostReach * (dot(along, along) + kFilterVariance));
  };
  const float* pinhole = in.pinholes + 4 * view;
  return (bits_of(p.center.z < 0.5f * kNearPlane) | beyond(pinhole[0] * p.ray_x + pinhole[2], p.along_u, in.width) |
          beyond(pinhole[1] * p.ray_y + pinhole[3], p.along_v, in.height)) == kEveryLaneBit;
}

// As `tiles_under` (splat.h), for lanes.
SB_INLINE Spans spans_of(const Lanes* splat, const Layout& layout) {
  const auto tile_at = [](Lanes place, int side) {
    const IntLanes pixel = to_int(clamped_to(place, 0.0f, 2e9f));
    return (pixel < side - 1 ? pixel : IntLanes{} + (side - 1)) / kTile;
  };
  const IntLanes left = tile_at(splat[kU] - splat[kExtentU] + 0.999f, layout.width);
  const IntLanes top = tile_at(splat[kV] - splat[kExtentV] + 0.999f, layout.height);
  const IntLanes right = tile_at(splat[kU] + splat[kExtentU], layout.width);
  const IntLanes bottom = tile_at(splat[kV] + splat[kExtentV], layout.height);
  const IntLanes listed = splat[kReach] > 0.0f && left <= right && top <= bottom;
  return {listed ? top * layout.across + left : IntLanes{} + Spans::kNoTile, bottom * layout.across + right,
          right - left + 1, IntLanes(splat[kDepth])};
}

template <int kRest>
void project_group(const ProjectionInput& in, const Relighting& relighting, const Layout& layout, int view, RowRange rows,
                   float* splats, Spans& spans) {
  spans.first = IntLanes{} + Spans::kNoTile;
  Group<kRest> group(in, rows);
  if (all_outside(group.input, view)) return;
  const Shape<Lanes> shape = group.read_shape();
  const Placed<Lanes> placed = place(ColumnRows(), shape, group.input, view);
  Columns<kSplatFloats> columns;
  Lanes* splat = columns.values;
  outline(placed, shape.opacity, in, view, splat);
  if (!any_of(splat[kReach] > 0.0f)) return;
  group.read_colors();
  Vec3<Lanes> color = shade<kRest>(ColumnRows(), placed, group.input.gaussians);
  splat[kBody] = to_float(LaneRows{0}.load(group.input.bodies));
  if (relighting.enabled && any_of(splat[kBody] > 0.0f)) {
    Columns<4> surface;
    surface.read(relighting.surfaces, rows);
    color = color * relighting.gain(surface.values, placed.camera_from_body,
                                    in.camera_from_body + Index(view) * in.body_count * 12);
  }
  splat[kRed] = color.x, splat[kGreen] = color.y, splat[kBlue] = color.z;
  spans = spans_of(splat, layout);
  columns.write(splats, {rows.first, kLanes});
}

// The number of entries of some groups, found without a visit to each tile.
Index entries_under(const Spans* spans, int groups, int across) {
  Index total = 0;
  for (const Spans* group = spans; group < spans + groups; ++group) {
    for (unsigned lanes = bits_of(group->first != Spans::kNoTile); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      total += Index((group->last[lane] - group->first[lane]) / across + 1) * group->columns[lane];
    }
  }
  return total;
}

}  // namespace

// The last of `tile_starts` is the number of entries. If that is above `most_entries`, the other outputs are invalid.
void project(SB_PROJECTION_PARAMETERS, SB_RELIGHTING_PARAMETERS, Index most_entries, float* splats, int* spans, Index* cells,
             Index* tile_starts) {
  const ProjectionInput in = SB_PROJECTION_INPUT;
  const Layout layout = SB_LAYOUT;
  const auto project_one = for_rest_count(rest_count, [](auto rest) { return &project_group<decltype(rest)::value>; });
  const bool may_overflow = Index(count) * view_count > most_entries / layout.tiles;
  std::atomic<Index> total{0};
  parallel_for(view_count * layout.runs, [&](int task) {
    const int view = task / layout.runs, run = task % layout.runs;
    float* view_splats = splats + layout.first_splat(view) * kSplatFloats;
    Spans* run_spans = reinterpret_cast<Spans*>(spans) + (layout.first_splat(view) + Index(run) * kRun) / kLanes;
    int groups = 0;
    layout.for_groups(run, [&](Index first, int rows) {
      project_one(in, SB_RELIGHTING, layout, view, {first, rows}, view_splats, run_spans[groups++]);
    });
    if (may_overflow && (total += entries_under(run_spans, groups, layout.across)) > most_entries) return;
    Index* counts = cells + layout.first_cell(view, run);
    std::fill_n(counts, layout.tiles, 0);
    for (int group = 0; group < groups; ++group) {
      run_spans[group].for_tiles(layout.across,
                                 [=](int tile, unsigned lanes) { counts[tile] += __builtin_popcount(lanes); });
    }
  });
  if (total > most_entries) {
    tile_starts[view_count * layout.tiles] = total;
  } else {
    place_lists(layout, cells, tile_starts);
  }
}
