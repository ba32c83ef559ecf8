// The `Rows` of the SIMD lanes (see common/portable.h), and loops that hand rows to the shared maths.
#pragma once
#include <algorithm>

#include "lanes.h"
#include "threads.h"

// kLanes consecutive rows, one to a lane.
struct LaneRows {
  using Value = Lanes;
  Index first;

  SB_INLINE Lanes number() const { return to_float(lane_numbers() + int(first)); }

  template <class Stored>
  SB_INLINE Lanes load(const Stored* array, int width = 1, int column = 0) const {
    const Stored* from = array + first * width + column;
    if constexpr (std::is_same_v<Stored, float>) {
      if (width == 1) return load_lanes(from);
    }
    Lanes values{};
    SB_UNROLL for (int lane = 0; lane < kLanes; ++lane) values[lane] = float(from[lane * width]);
    return values;
  }

  SB_INLINE void store(Lanes values, float* array, int width = 1, int column = 0) const {
    float* to = array + first * width + column;
    if (width == 1) return store_lanes(values, to);
    SB_UNROLL for (int lane = 0; lane < kLanes; ++lane) to[lane * width] = values[lane];
  }

  template <int kWidth>
  SB_INLINE void load_row(const float* array, Lanes (&values)[kWidth]) const {
    static_assert(kWidth % kLanes == 0);
    SB_UNROLL for (int column = 0; column < kWidth; column += kLanes) {
      Lanes square[kLanes];
      SB_UNROLL for (int k = 0; k < kLanes; ++k) square[k] = load_lanes(array + (first + k) * kWidth + column);
      transpose(square);
      SB_UNROLL for (int k = 0; k < kLanes; ++k) values[column + k] = square[k];
    }
  }

  template <int kWidth>
  SB_INLINE void store_row(const Lanes (&values)[kWidth], float* array) const {
    if constexpr (kWidth % kLanes != 0) {
      SB_UNROLL for (int k = 0; k < kWidth; ++k) store(values[k], array, kWidth, k);
    } else {
      SB_UNROLL for (int column = 0; column < kWidth; column += kLanes) {
        Lanes square[kLanes];
        SB_UNROLL for (int k = 0; k < kLanes; ++k) square[k] = values[column + k];
        transpose(square);
        SB_UNROLL for (int k = 0; k < kLanes; ++k) store_lanes(square[k], array + (first + k) * kWidth + column);
      }
    }
  }

  template <int kWidth>
  SB_INLINE void look_up(const float* table, const int* choices, Lanes (&values)[kWidth]) const {
    IntLanes chosen;
    std::memcpy(&chosen, choices + first, sizeof chosen);
    SB_UNROLL for (int k = 0; k < kWidth; ++k) values[k] = filled<Lanes>(table[chosen[0] * kWidth + k]);
    if (!any_of(chosen != chosen[0])) return;
    for (int lane = 1; lane < kLanes; ++lane) {
      const IntLanes here = lane_numbers() == lane;
      SB_UNROLL for (int k = 0; k < kWidth; ++k) {
        values[k] = here ? filled<Lanes>(table[chosen[lane] * kWidth + k]) : values[k];
      }
    }
  }
};

// Calls work(rows) over [begin, end): whole sets of lanes, then the last few rows one by one.
template <class Work>
SB_INLINE void for_rows(Index begin, Index end, const Work& work) {
  for (; begin + kLanes <= end; begin += kLanes) work(LaneRows{begin});
  for (; begin < end; ++begin) work(OneRow{begin});
}

// Calls work(begin, end) on all threads, over ranges of `grain` items that cover [0, count).
template <class Work>
void parallel_ranges(Index count, Index grain, const Work& work) {
  parallel_for(int((count + grain - 1) / grain),
               [&](int task) { work(task * grain, std::min(count, (task + 1) * grain)); });
}
