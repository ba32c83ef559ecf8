// Soft shadows, a point or a node of the lattice to a thread.
#include "../common/contact_shading.h"
#include "../common/shaded_images.h"
#include "launch.cuh"

SB_KERNEL hidden_light(SB_CASTERS_PARAMETERS, const float* points, const int* bodies, float* hidden) {
  if (thread_number() < count) SB_CASTERS.write_hidden(thread_number(), points, bodies, hidden);
}

SB_KERNEL shade_lattice(SB_SHADED_PARAMETERS, float* gains) {
  if (thread_number() >= count) return;
  const ShadedImages images = SB_SHADED;
  const Node node = images.node_at(int(thread_number()));
  const Point gain = images.compute_gain(node.view, node.column * kShadeStep, node.row * kShadeStep);
  float* const to = gains + 3 * thread_number();
  to[0] = gain.x, to[1] = gain.y, to[2] = gain.z;
}

SB_KERNEL shade_cells(SB_SHADED_PARAMETERS, const float* gains, unsigned char* rgb) {
  const ShadedImages images = SB_SHADED;
  if (thread_number() < count) images.shade_cell(images.node_at(int(thread_number())), gains, rgb);
}

SB_KERNEL shade_contacts(SB_CONTACT_PARAMETERS, unsigned char* rgb) {
  if (thread_number() < count) SB_CONTACT.shade_run(thread_number(), rgb);
}
