// TSDF fusion and marching cubes, with one thread for each pixel or voxel.
#include "../common/meshing.h"
#include "launch.cuh"

SB_KERNEL index_blocks(int count, SB_TABLE_PARAMETERS) {
  if (thread_number() < count) SB_TABLE.index(int(thread_number()));
}

// Neighboring pixels mostly meet the same block, so of a run of lanes only the first goes to the table.
SB_KERNEL find_blocks(SB_SEARCH_PARAMETERS, SB_TABLE_PARAMETERS) {
  const BlockTable table = SB_TABLE;
  if (table.stalled_earlier()) return;
  if (thread_number() == 0) table.clear_next_list();
  const BlockSearch search = SB_SEARCH;
  const int pixel = int(thread_number()), lane = threadIdx.x % kWarp;
  const float measured = pixel < count ? depth[pixel] : 0.0f;
  Index previous = kNoKey;
  for (int step = -search.steps; step <= search.steps; ++step) {
    const Vec3<float> block = search.block_at(float(pixel % width), float(pixel / width), measured, step);
    const Index key = block.x < kKeyOffset ? key_of(block) : kNoKey;
    const int low = int(key), high = int(key >> 32), before = (lane + kWarp - 1) % kWarp;
    const int low_before = __shfl_sync(kAllLanes, low, before), high_before = __shfl_sync(kAllLanes, high, before);
    if (key != kNoKey && key != previous && (lane == 0 || low != low_before || high != high_before)) table.touch(key);
    previous = key;
  }
}

SB_INLINE void update_voxel(const Integration& integration, int slot, Index voxel) {
  const OneRow row{voxel % kBlockVoxels};
  const Sighting<float> at = integration.sight(first_voxel(integration.keys[slot]), row);
  if (at.seen()) integration.update(integration.planes_of(slot), row, at);
}

// Only the device knows how many blocks are listed, so `count` threads stride over them.
SB_KERNEL integrate(SB_INTEGRATION_PARAMETERS, const int* listed, const int* counters, int stamp) {
  const Index end = Index(listed_count(counters, stamp)) * kBlockVoxels;
  if (thread_number() >= end || thread_number() >= count) return;
  const Integration integration = SB_INTEGRATION;
  for (Index voxel = thread_number(); voxel < end; voxel += count) {
    update_voxel(integration, listed[voxel / kBlockVoxels], voxel);
  }
}

SB_KERNEL carve(SB_INTEGRATION_PARAMETERS) {
  if (thread_number() < count) update_voxel(SB_INTEGRATION, int(thread_number() / kBlockVoxels), thread_number());
}

SB_KERNEL count_cubes(SB_CUBES_PARAMETERS, int* codes, int* vertex_counts, int* face_counts) {
  if (thread_number() < count) SB_CUBES.count(thread_number(), codes, vertex_counts, face_counts);
}

SB_KERNEL write_cubes(SB_CUBES_PARAMETERS, const Index* keys, const int* codes, const int* vertex_ends,
                      const int* face_ends, float* vertices, int* faces) {
  if (thread_number() < count) SB_CUBES.write(thread_number(), keys, codes, vertex_ends, face_ends, vertices, faces);
}
