// Soft shadows. On the lattice each lane has a node, and a task takes a few rows of nodes.
#include "kernels.h"

namespace {

constexpr Index kPointsInTask = 256, kRowsInTask = 4, kRunsInTask = 128;

// The nodes from `first` on, as far as its row goes.
SB_INLINE void write_nodes(const ShadedImages& images, Node first, float* gains) {
  const int y = std::min(first.row * kShadeStep, images.height - 1);
  const IntLanes x = at_most((first.column + lane_numbers()) * kShadeStep, IntLanes{} + (images.width - 1));
  const Index row = images.pixel(first.view, 0, y);
  Lanes z, body;
  SB_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    z[lane] = images.depth[row + x[lane]], body[lane] = float(images.ids[row + x[lane]]);
  }
  const Vec3<Lanes> gain = images.compute_gain(first.view, to_float(x), filled<Lanes>(float(y)), z, body);
  float* to = gains + 3 * images.number_of(first);
  for (int lane = 0; lane < std::min(kLanes, images.across() - first.column); ++lane, to += 3) {
    to[0] = gain.x[lane], to[1] = gain.y[lane], to[2] = gain.z[lane];
  }
}

// Calls visit(images, node) on all threads, for every `step`-th node of each row. `count` is of all nodes.
template <class Visit>
void for_nodes(const ShadedImages& shared, int count, int step, const Visit& visit) {
  parallel_ranges(count / shared.across(), kRowsInTask, [&](int begin, int end) {
    const ShadedImages images = shared;  // A copy, which a write to the image cannot alias.
    for (int row = begin; row < end; ++row) {
      for (Node node = images.node_at(row * images.across()); node.column < images.across(); node.column += step) {
        visit(images, node);
      }
    }
  });
}

}  // namespace

void hidden_light(SB_CASTERS_PARAMETERS, const float* points, const int* bodies, float* hidden) {
  parallel_ranges(count, kPointsInTask, [&, scene = SB_CASTERS](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) scene.write_hidden(row, points, bodies, hidden);
  });
}

void shade_lattice(SB_SHADED_PARAMETERS, float* gains) {
  for_nodes(SB_SHADED, count, kLanes, [=](const ShadedImages& images, Node node) { write_nodes(images, node, gains); });
}

void shade_cells(SB_SHADED_PARAMETERS, const float* gains, unsigned char* rgb) {
  for_nodes(SB_SHADED, count, 1, [=](const ShadedImages& images, Node node) { images.shade_cell(node, gains, rgb); });
}

void shade_contacts(SB_CONTACT_PARAMETERS, unsigned char* rgb) {
  parallel_ranges(count, kRunsInTask, [&](Index begin, Index end) {
    const ContactImages images = SB_CONTACT;
    for (Index run = begin; run < end; ++run) images.shade_run(run, rgb);
  });
}
