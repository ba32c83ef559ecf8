// Fusion, a voxel to a lane, and mesh extraction.
#include "kernels.h"

constexpr Index kGrain = 32 * kBlockVoxels;

void find_blocks(SB_SEARCH_PARAMETERS) {
  parallel_ranges(count, kGrain, [search = SB_SEARCH](Index begin, Index end) {
    for (Index pixel = begin; pixel < end; ++pixel) search.visit(int(pixel));
  });
}

void integrate(SB_INTEGRATION_PARAMETERS) {
  parallel_ranges(count, kGrain, [integration = SB_INTEGRATION](Index begin, Index end) {
    for (Index voxel = begin; voxel < end; voxel += kLanes) {
      integration.update(voxel / kBlockVoxels, LaneRows{voxel % kBlockVoxels});
    }
  });
}

void count_cubes(SB_CUBES_PARAMETERS, int* codes, int* vertex_counts, int* face_counts) {
  parallel_ranges(count, kGrain, [&, cubes = SB_CUBES](Index begin, Index end) {
    for (Index voxel = begin; voxel < end; ++voxel) cubes.count(voxel, codes, vertex_counts, face_counts);
  });
}

void write_cubes(SB_CUBES_PARAMETERS, const Index* keys, const int* codes, const int* vertex_ends,
                 const int* face_ends, float* vertices, int* faces) {
  parallel_ranges(count, kGrain, [&, cubes = SB_CUBES](Index begin, Index end) {
    for (Index voxel = begin; voxel < end; ++voxel) cubes.write(voxel, keys, codes, vertex_ends, face_ends, vertices, faces);
  });
}
