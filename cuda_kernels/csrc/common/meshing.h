// Marching cubes over voxel blocks, in two passes: count, then write.
//
// A voxel owns the three edges that leave it along +x, +y and +z, and the cube of which it is the lowest
// corner. Corner c of a cube is offset by the bits of c, x lowest. marching_cubes.py makes the table of cases.
#pragma once
#include "fusion.h"

constexpr int kCaseWidth = 16;  // the number of triangles, then up to 15 edges, each 3 * corner + axis

struct Cubes {
  const float* voxels;
  const Index* neighbors;  // (blocks, 8): the block at each corner's offset, or -1
  const int* table;         // (256, kCaseWidth)
  float min_confidence;

  // The number of the voxel at a corner of `voxel`'s cube; negative if its block does not exist.
  SB_INLINE Index at_corner(Index voxel, int corner) const {
    const int x = int(voxel & 7) + (corner & 1), y = int(voxel >> 3 & 7) + (corner >> 1 & 1);
    const int z = int(voxel >> 6 & 7) + (corner >> 2);
    const Index block = neighbors[voxel / kBlockVoxels * 8 + (x >> 3 | y >> 3 << 1 | z >> 3 << 2)];
    return block * kBlockVoxels + ((x & 7) | (y & 7) << 3 | (z & 7) << 6);
  }

  SB_INLINE float value(Index voxel, int plane) const {
    return voxels[(voxel / kBlockVoxels * kVoxelPlanes + plane) * kBlockVoxels + voxel % kBlockVoxels];
  }

  // The cube's case in the low 8 bits (0 unless all corners are known), and above them a bit for each
  // of the voxel's own edges that the surface crosses.
  SB_INLINE int classify(Index voxel) const {
    if (!(value(voxel, kConfidence) > min_confidence)) return 0;
    int known = 0, inside = 0, edges = 0;
    for (int corner = 0; corner < 8; ++corner) {
      const Index other = at_corner(voxel, corner);
      if (other < 0 || !(value(other, kConfidence) > min_confidence)) continue;
      known |= 1 << corner;
      inside |= int(value(other, kDistance) < 0.0f) << corner;
    }
    for (int axis = 0; axis < 3; ++axis) edges |= (known >> (1 << axis) & (inside >> (1 << axis) ^ inside) & 1) << axis;
    return (known == 255 ? inside : 0) | edges << 8;
  }

  static SB_INLINE int vertices_before(int code, int axis) {
    const int edges = code >> 8 & ((1 << axis) - 1);
    return (edges & 1) + (edges >> 1 & 1) + (edges >> 2);
  }

  SB_INLINE void count(Index voxel, int* codes, int* vertex_counts, int* face_counts) const {
    const int code = codes[voxel] = classify(voxel);
    vertex_counts[voxel] = vertices_before(code, 3);
    face_counts[voxel] = table[(code & 255) * kCaseWidth];
  }

  // A vertex is 7 floats: position in voxels, color, confidence.
  SB_INLINE void write_vertex(Index voxel, int axis, Index key, float* vertex) const {
    const Index other = at_corner(voxel, 1 << axis);
    const float from = value(voxel, kDistance), to = value(other, kDistance);
    // The vertex is kept away from the corners, so that no two vertices coincide and no triangle is degenerate.
    const float t = clamped_to(from / (from - to), 0.01f, 0.99f);
    const Vec3<float> first = first_voxel(key);
    vertex[0] = first.x + float(voxel & 7), vertex[1] = first.y + float(voxel >> 3 & 7);
    vertex[2] = first.z + float(voxel >> 6 & 7);
    vertex[axis] += t;
    const float paint =
        value(voxel, kColorConfidence) > 0.0f ? (value(other, kColorConfidence) > 0.0f ? t : 0.0f) : 1.0f;
    for (int k = 0; k < 3; ++k) {
      vertex[3 + k] = (1.0f - paint) * value(voxel, kVoxelRed + k) + paint * value(other, kVoxelRed + k);
    }
    vertex[6] = (1.0f - t) * value(voxel, kConfidence) + t * value(other, kConfidence);
  }

  // The `ends` are running totals of the counts, each including its own voxel, with blocks in any order.
  SB_INLINE void write(Index voxel, const Index* keys, const int* codes, const int* vertex_ends,
                       const int* face_ends, float* vertices, int* faces) const {
    const int code = codes[voxel];
    if (code == 0) return;
    Index vertex = vertex_ends[voxel] - vertices_before(code, 3);
    for (int axis = 0; axis < 3; ++axis) {
      if (code >> (8 + axis) & 1) write_vertex(voxel, axis, keys[voxel / kBlockVoxels], vertices + 7 * vertex++);
    }
    const int* entry = table + (code & 255) * kCaseWidth;
    for (int k = 0; k < 3 * entry[0]; ++k) {
      const Index owner = at_corner(voxel, entry[1 + k] / 3);
      faces[3 * Index(face_ends[voxel] - entry[0]) + k] =
          vertex_ends[owner] - vertices_before(codes[owner], 3) + vertices_before(codes[owner], entry[1 + k] % 3);
    }
  }
};

#define SB_CUBES_PARAMETERS \
  int count, const float *voxels, const Index *neighbors, const int *table, float min_confidence
#define SB_CUBES Cubes{voxels, neighbors, table, min_confidence}
