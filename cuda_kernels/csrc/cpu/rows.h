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

  SB_INLINE Lanes load(const float* array) const { return load_lanes(array + first); }
  SB_INLINE IntLanes load(const int* array) const {
    IntLanes values;
    std::memcpy(&values, array + first, sizeof values);
    return values;
  }
  SB_INLINE void store(Lanes values, float* array) const { store_lanes(values, array + first); }

  template <int kWidth>
  SB_INLINE void look_up(const float* table, const int* choices, Lanes (&values)[kWidth]) const {
    const IntLanes chosen = load(choices);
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
