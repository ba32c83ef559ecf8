// Fusion and mesh extraction, a pixel or a voxel to a thread.
#include "../common/meshing.h"
#include "launch.cuh"

SB_KERNEL find_blocks(SB_SEARCH_PARAMETERS) {
  if (thread_number() < count) SB_SEARCH.visit(int(thread_number()));
}

SB_KERNEL integrate(SB_INTEGRATION_PARAMETERS) {
  const Index voxel = thread_number();
  if (voxel < count) SB_INTEGRATION.update(voxel / kBlockVoxels, OneRow{voxel % kBlockVoxels});
}

SB_KERNEL count_cubes(SB_CUBES_PARAMETERS, int* codes, int* vertex_counts, int* face_counts) {
  if (thread_number() < count) SB_CUBES.count(thread_number(), codes, vertex_counts, face_counts);
}

SB_KERNEL write_cubes(SB_CUBES_PARAMETERS, const Index* keys, const int* codes, const int* vertex_ends,
                      const int* face_ends, float* vertices, int* faces) {
  if (thread_number() < count) SB_CUBES.write(thread_number(), keys, codes, vertex_ends, face_ends, vertices, faces);
}
