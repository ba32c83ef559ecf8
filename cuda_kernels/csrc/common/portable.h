// A portability layer, with which the same math compiles for a GPU thread and for a SIMD vector.
//
// The shared headers are templates over T, which is `float` under CUDA and `Lanes` (cpu/lanes.h) on the
// CPU. Both have arithmetic, comparisons, && and ?:, and the functions below. They reach memory through a
// `Rows` object, which stands for the array rows that the thread or the lanes are working on.
#pragma once

#ifdef __CUDACC__
#define SB_INLINE __device__ __forceinline__
#define SB_UNROLL _Pragma("unroll")
#define SB_VECTORIZE SB_UNROLL
#else
#include <math.h>
#define SB_INLINE inline __attribute__((always_inline))
#define SB_UNROLL _Pragma("GCC unroll 16")
#define SB_VECTORIZE _Pragma("GCC unroll 1")  // a short loop is vectorized only if it is not unrolled first
#endif

using Index = long long;

SB_INLINE float exponential(float x) { return expf(x); }
SB_INLINE float logarithm(float x) { return logf(x); }
SB_INLINE float square_root(float x) { return sqrtf(x); }
SB_INLINE float round_down(float x) { return floorf(x); }
SB_INLINE bool any_of(bool condition) { return condition; }

template <class T> SB_INLINE T filled(float x) { return x - T{}; }
// Both give `bound` where x is NaN.
template <class T> SB_INLINE T at_least(T x, T bound) { return x > bound ? x : bound; }
template <class T> SB_INLINE T at_most(T x, T bound) { return x < bound ? x : bound; }
template <class T> SB_INLINE T clamped(T x, T low, T high) { return at_most(at_least(x, low), high); }
template <class T> SB_INLINE T clamped_to(T x, float low, float high) {
  return clamped(x, filled<T>(low), filled<T>(high));
}
template <class T> SB_INLINE T magnitude(T x) { return at_least(x, -x); }
template <class T> SB_INLINE T sign_of(T x) {
  return x > 0.0f ? filled<T>(1.0f) : (x < 0.0f ? filled<T>(-1.0f) : T{});
}

template <class T>
struct Vec3 {
  T x, y, z;
  friend SB_INLINE Vec3 operator+(Vec3 a, Vec3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
  friend SB_INLINE Vec3 operator-(Vec3 a, Vec3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
  friend SB_INLINE Vec3 operator*(Vec3 a, T s) { return {a.x * s, a.y * s, a.z * s}; }
  friend SB_INLINE T dot(Vec3 a, Vec3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
  friend SB_INLINE Vec3 cross(Vec3 a, Vec3 b) {
    return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
  }
};

template <class T>
SB_INLINE Vec3<T> spread(Vec3<float> v) { return {filled<T>(v.x), filled<T>(v.y), filled<T>(v.z)}; }

template <class T>
struct Mat3 {
  Vec3<T> x, y, z;  // rows
  SB_INLINE Vec3<T> times(Vec3<T> v) const { return {dot(x, v), dot(y, v), dot(z, v)}; }
  SB_INLINE Vec3<T> transposed_times(Vec3<T> v) const { return x * v.x + y * v.y + z * v.z; }
};

// The pixel that holds the point (u, v); 0 unless `inside`.
SB_INLINE float pixel_at(const float* image, int width, float u, float v, bool inside) {
  return inside ? image[int(v) * width + int(u)] : 0.0f;
}
// The same for an image of three bytes a pixel, but the result is undefined unless `inside`.
SB_INLINE Vec3<float> color_at(const unsigned char* image, int width, int /*height*/, float u, float v, bool inside) {
  const unsigned char* pixel = image + (inside ? 3 * (int(v) * width + int(u)) : 0);
  return {float(pixel[0]), float(pixel[1]), float(pixel[2])};
}

// The `Rows` of a single thread: row `index` of arrays that have `width` columns.
struct OneRow {
  using Value = float;
  Index index;
  SB_INLINE float number() const { return float(index); }
  template <class Stored> SB_INLINE float load(const Stored* array, int width = 1, int column = 0) const {
    return float(array[index * width + column]);
  }
  SB_INLINE void store(float value, float* array, int width = 1, int column = 0) const {
    array[index * width + column] = value;
  }
  template <int kWidth> SB_INLINE void load_row(const float* array, float (&values)[kWidth]) const {
    SB_UNROLL for (int k = 0; k < kWidth; ++k) values[k] = load(array, kWidth, k);
  }
  template <int kWidth> SB_INLINE void store_row(const float (&values)[kWidth], float* array) const {
    SB_UNROLL for (int k = 0; k < kWidth; ++k) store(values[k], array, kWidth, k);
  }
  // The row of `table` that this row's entry in `choices` names.
  template <int kWidth>
  SB_INLINE void look_up(const float* table, const int* choices, float (&values)[kWidth]) const {
    OneRow{choices[index]}.load_row(table, values);
  }
};
