// A Gaussian's higher harmonics are a row of up to 45 floats. Were each thread to read its own row, every load
// of a warp would touch 32 cache lines. So a warp copies its 32 rows through shared memory, in address order.
#pragma once
#include "../common/harmonics.h"
#include "launch.cuh"

// Rows of an odd length put a warp's threads in different banks.
SB_INLINE constexpr int padded(int width) { return width | 1; }

struct Staging {
  float warps[kWarps][kWarp * padded(3 * kMaxRest)];
  SB_INLINE float* mine() { return warps[warp_number()]; }
};

// The `Rows` of a thread whose wide arrays, those of more than four columns, are staged.
struct StagedRow : OneRow {
  SB_INLINE OneRow row(int width) const { return {width > 4 ? Index(lane_number()) : index}; }
  SB_INLINE int stride(int width) const { return width > 4 ? padded(width) : width; }

  template <class Stored>
  SB_INLINE float load(const Stored* array, int width = 1, int column = 0) const {
    return row(width).load(array, stride(width), column);
  }
  SB_INLINE void store(float value, float* array, int width = 1, int column = 0) const {
    row(width).store(value, array, stride(width), column);
  }
};

// Calls copy(place in the array, place in the staging) for the warp's rows, from `first`, of `count` in all.
template <int kWidth, class Copy>
SB_INLINE void for_staged(Index first, int count, Copy copy) {
  if constexpr (kWidth > 0) {
    const int values = int(at_most(count - first, Index(kWarp))) * kWidth;
    __syncwarp();
    SB_UNROLL for (int round = 0; round < kWidth; ++round) {
      const int k = round * kWarp + lane_number();
      if (k < values) copy(first * kWidth + k, k + k / kWidth * (padded(kWidth) - kWidth));
    }
    __syncwarp();
  }
}

// Calls work(Rest<count>) with the number of higher harmonics as a constant.
template <int kCount>
struct Rest {
  static constexpr int value = kCount;
};

template <class Work>
SB_INLINE void with_rest_count(int count, Work work) {
  switch (count) {
    case 0: return work(Rest<0>{});
    case 3: return work(Rest<3>{});
    case 8: return work(Rest<8>{});
    default: return work(Rest<15>{});
  }
}
