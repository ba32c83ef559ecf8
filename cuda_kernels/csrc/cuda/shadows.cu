// Soft shadows, a point or a node of the lattice to a thread.
#include "../common/shadows.h"
#include "launch.cuh"

SB_KERNEL hidden_light(SB_CASTERS_PARAMETERS, const float* points, const int* bodies, float* hidden) {
  if (thread_number() < count) SB_CASTERS.write_hidden(thread_number(), points, bodies, hidden);
}

SB_KERNEL shade_lattice(SB_SHADED_PARAMETERS, float* gains) {
  if (thread_number() < count) SB_SHADED.write_node(int(thread_number()), gains);
}

SB_KERNEL shade_cells(SB_SHADED_PARAMETERS, const float* gains, unsigned char* rgb) {
  if (thread_number() < count) SB_SHADED.shade_cell(int(thread_number()), gains, rgb);
}
