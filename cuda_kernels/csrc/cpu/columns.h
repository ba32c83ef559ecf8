// Gaussians transposed to a structure of arrays, kLanes at a time, so that the shared maths loads whole sets of lanes.
//
// A last, short group is padded and takes the same path. A Gaussian's results then do not depend on its place
// in the arrays, which the static layer cache relies on.
#pragma once
#include "kernels.h"

// The `Rows` of arrays that are (width, kLanes).
struct ColumnRows : LaneRows {
  SB_INLINE ColumnRows() : LaneRows{0} {}
  SB_INLINE Lanes load(const float* array, int = 1, int column = 0) const {
    return load_lanes(array + column * kLanes);
  }
  SB_INLINE void store(Lanes values, float* array, int = 1, int column = 0) const {
    store_lanes(values, array + column * kLanes);
  }
  template <int kWidth>
  SB_INLINE void store_row(const Lanes (&values)[kWidth], float* array) const {
    SB_UNROLL for (int k = 0; k < kWidth; ++k) store(values[k], array, kWidth, k);
  }
};

// The rows from `first` to `first + count` of an array. There are kLanes at the most.
struct RowRange {
  Index first;
  int count;
};

template <int kWidth>
struct Columns {
  Lanes values[kWidth];

  SB_INLINE float* data() { return reinterpret_cast<float*>(values); }

  // Prefetch explicitly, since a group takes too long for the processor to start the next one's loads early.
  static SB_INLINE void prefetch_after(const float* group) {
    constexpr int kRowsAhead = 48, kLineFloats = 16;
    SB_UNROLL for (int k = 0; k < kWidth * kLanes; k += kLineFloats) {
      __builtin_prefetch(group + kRowsAhead * kWidth + k);
    }
  }

  SB_INLINE void read(const float* array, RowRange rows) {
    float padded[kWidth * kLanes];
    const float* from = array + rows.first * kWidth;
    prefetch_after(from);
    if (rows.count < kLanes) {
      std::fill(std::copy_n(from, rows.count * kWidth, padded), std::end(padded), 0.0f);
      from = padded;
    }
    SB_UNROLL for (int k = 0; k < kWidth; ++k) values[k] = load_lanes(from + k * kLanes);
    rows_to_columns(values);
  }

  // Overwrites `values`.
  SB_INLINE void write(float* array, RowRange rows) {
    float padded[kWidth * kLanes];
    float* to = rows.count < kLanes ? padded : array + rows.first * kWidth;
    prefetch_after(array + rows.first * kWidth);
    columns_to_rows(values);
    SB_UNROLL for (int k = 0; k < kWidth; ++k) store_lanes(values[k], to + k * kLanes);
    if (rows.count < kLanes) std::copy_n(padded, rows.count * kWidth, array + rows.first * kWidth);
  }
};

template <>
struct Columns<0> {
  SB_INLINE float* data() { return nullptr; }
  SB_INLINE void read(const float*, RowRange) {}
  SB_INLINE void write(float*, RowRange) {}
};

template <int kRest>
struct GaussianColumns {
  Columns<3> means, log_scales;
  Columns<4> wxyz;
  Columns<1> opacity_logits;
  Columns<3> sh_dc;
  Columns<3 * kRest> sh_rest;

  template <class Float>
  SB_INLINE GaussianArrays<Float> arrays() {
    return {means.data(), log_scales.data(), wxyz.data(), opacity_logits.data(), sh_dc.data(), sh_rest.data()};
  }

  SB_INLINE void write(const GaussianArrays<float>& to, RowRange rows) {
    means.write(to.means, rows), log_scales.write(to.log_scales, rows), wxyz.write(to.wxyz, rows);
    opacity_logits.write(to.opacity_logits, rows), sh_dc.write(to.sh_dc, rows), sh_rest.write(to.sh_rest, rows);
  }
};

// A group of Gaussians, read in steps so that a hidden one costs little. `input` is for use with ColumnRows.
template <int kRest>
class Group {
 public:
  ProjectionInput input;

  // Reads positions, sizes and bodies.
  SB_INLINE Group(const ProjectionInput& all, RowRange rows) : input(all), all_(all.gaussians), rows_(rows) {
    input.gaussians = columns_.template arrays<const float>(), input.bodies = bodies_;
    columns_.means.read(all_.means, rows), columns_.log_scales.read(all_.log_scales, rows);
    if (rows.count == kLanes) {
      __builtin_prefetch(all.bodies + rows.first + 4 * kLanes);
      std::memcpy(bodies_, all.bodies + rows.first, sizeof bodies_);
    } else {
      for (int lane = 0; lane < kLanes; ++lane) bodies_[lane] = all.bodies[rows.first + std::min(lane, rows.count - 1)];
    }
  }

  // Padding has a quaternion of 0, and so is never visible.
  SB_INLINE Shape<Lanes> read_shape() {
    columns_.wxyz.read(all_.wxyz, rows_), columns_.opacity_logits.read(all_.opacity_logits, rows_);
    return load_shape(ColumnRows(), input.gaussians);
  }

  SB_INLINE void read_colors() { columns_.sh_dc.read(all_.sh_dc, rows_), columns_.sh_rest.read(all_.sh_rest, rows_); }

 private:
  const GaussianArrays<const float>& all_;
  RowRange rows_;
  GaussianColumns<kRest> columns_;
  int bodies_[kLanes];
};

// Returns choose(the number of higher harmonics, as a constant).
template <class Choose>
auto for_rest_count(int count, const Choose& choose) {
  switch (count) {
    case 0: return choose(std::integral_constant<int, 0>());
    case 3: return choose(std::integral_constant<int, 3>());
    case 8: return choose(std::integral_constant<int, 8>());
    default: return choose(std::integral_constant<int, kMaxRest>());
  }
}
