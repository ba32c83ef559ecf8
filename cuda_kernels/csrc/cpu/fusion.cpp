// TSDF fusion, with one voxel in each SIMD lane, and mesh extraction.
#include <vector>

#include "kernels.h"

namespace {

constexpr Index kGrain = 32 * kBlockVoxels;
constexpr int kBandRows = 32;  // of the depth image, for one task of the search

// The keys that one task finds, in order, less most of the repeats.
class FoundKeys {
 public:
  explicit FoundKeys(std::vector<Index>& keys) : keys_(keys) { std::fill_n(recent_, kRecent, kNoKey); }

  SB_INLINE void add(Index key) {
    if (std::exchange(recent_[hash_of(key) % kRecent], key) != key) keys_.push_back(key);
  }

 private:
  static constexpr int kRecent = 1024;
  std::vector<Index>& keys_;
  Index recent_[kRecent];
};

SB_INLINE unsigned differing(Vec3<Lanes> a, Vec3<Lanes> b) {
  return bits_of(a.x != b.x) | bits_of(a.y != b.y) | bits_of(a.z != b.z);
}

// Goes down kLanes columns. A pixel's block is recorded only if neither the pixel above nor that to the left met it.
void search_columns(const BlockSearch& search, const float* depth, int width, int left, int top, int bottom,
                    FoundKeys& found) {
  const Lanes column = to_float(lane_numbers() + left);
  for (int step = -search.steps; step <= search.steps; ++step) {
    Vec3<Lanes> above = {filled<Lanes>(kKeyOffset), Lanes{}, Lanes{}};
    for (int row = top; row < bottom; ++row) {
      const float* pixels = depth + Index(row) * width + left;
      __builtin_prefetch(pixels + kLanes);
      const Lanes measured = load_some(pixels, width - left);
      const Vec3<Lanes> block = search.block_at(column, filled<Lanes>(row), measured, step);
      const Vec3<Lanes> beside = {shifted_up(block.x), shifted_up(block.y), shifted_up(block.z)};
      unsigned news = bits_of(block.x < float(kKeyOffset)) & differing(block, above) & (differing(block, beside) | 1);
      for (; news; news &= news - 1) {
        const int lane = __builtin_ctz(news);
        found.add(key_of({block.x[lane], block.y[lane], block.z[lane]}));
      }
      above = block;
    }
  }
}

// The iterations of two short loops overlap. One long loop would wait for three gathers in a row, and then for memory.
SB_INLINE void update_block(const Integration& integration, int slot) {
  float* planes = integration.planes_of(slot);
  const Vec3<float> first = first_voxel(integration.keys[slot]);
  Sighting<Lanes> sightings[kBlockVoxels / kLanes];
  int seen[kBlockVoxels / kLanes], count = 0;
  for (int voxel = 0; voxel < kBlockVoxels; voxel += kLanes) {
    const Sighting<Lanes> at = sightings[voxel / kLanes] = integration.sight(first, LaneRows{voxel});
    seen[count] = voxel, count += any_of(at.seen());
  }
  for (int k = 0; k < count; ++k) integration.update(planes, LaneRows{seen[k]}, sightings[seen[k] / kLanes]);
}

// Updates the blocks slot_of(0) ... slot_of(blocks - 1).
template <class SlotOf>
void update_blocks(const Integration& shared, int blocks, const SlotOf& slot_of) {
  parallel_ranges(blocks, kGrain / kBlockVoxels, [&](Index begin, Index end) {
    const Integration integration = shared;  // a copy that no store can alias, and that so stays in registers
    for (Index block = begin; block < end; ++block) update_block(integration, slot_of(block));
  });
}

}  // namespace

void index_blocks(int count, SB_TABLE_PARAMETERS) {
  for (int slot = 0; slot < count; ++slot) SB_TABLE.index(slot);
}

// The threads only collect keys. One thread inserts them, so slots are assigned in a fixed order.
void find_blocks(SB_SEARCH_PARAMETERS, SB_TABLE_PARAMETERS) {
  const BlockTable table = SB_TABLE;
  if (table.stalled_earlier()) return;
  table.clear_next_list();
  const int height = count / width;
  std::vector<std::vector<Index>> bands((height + kBandRows - 1) / kBandRows);
  parallel_ranges(height, kBandRows, [&, search = SB_SEARCH](int top, int bottom) {
    FoundKeys found(bands[top / kBandRows]);
    for (int left = 0; left < width; left += kLanes) search_columns(search, depth, width, left, top, bottom, found);
  });
  for (const auto& band : bands) {
    for (const Index key : band) table.touch(key);
  }
}

void integrate([[maybe_unused]] SB_INTEGRATION_PARAMETERS, const int* listed, const int* counters, int stamp) {
  update_blocks(SB_INTEGRATION, listed_count(counters, stamp), [=](Index block) { return listed[block]; });
}

void carve(SB_INTEGRATION_PARAMETERS) {
  update_blocks(SB_INTEGRATION, count / kBlockVoxels, [](Index block) { return int(block); });
}

void count_cubes(SB_CUBES_PARAMETERS, int* codes, int* vertex_counts, int* face_counts) {
  parallel_ranges(count, kGrain, [&, cubes = SB_CUBES](Index begin, Index end) {
    for (Index voxel = begin; voxel < end; ++voxel) cubes.count(voxel, codes, vertex_counts, face_counts);
  });
}

void write_cubes(SB_CUBES_PARAMETERS, const Index* keys, const int* codes, const int* vertex_ends,
                 const int* face_ends, float* vertices, int* faces) {
  parallel_ranges(count, kGrain, [&, cubes = SB_CUBES](Index begin, Index end) {
    for (Index voxel = begin; voxel < end; ++voxel) {
      cubes.write(voxel, keys, codes, vertex_ends, face_ends, vertices, faces);
    }
  });
}
