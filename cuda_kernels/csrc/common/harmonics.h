// Real spherical harmonics to degree 3, in the order and with the signs of 3DGS PLY files.
#pragma once
#include "portable.h"

constexpr float kHarmonicDC = 0.28209479177387814f;
constexpr int kMaxRest = 15;

// A dual number (forward-mode differentiation), so that one formula for the basis gives the derivatives too.
template <class T>
struct Dual {
  T value;
  Vec3<T> slope;
  friend SB_INLINE Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
  friend SB_INLINE Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
  friend SB_INLINE Dual operator*(float s, Dual a) { return {s * a.value, a.slope * filled<T>(s)}; }
  friend SB_INLINE Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, a.slope * b.value + b.slope * a.value};
  }
};

// The first kRest (0, 3, 8 or 15) harmonics above the constant one, at the unit direction (x, y, z).
template <int kRest, class T>
SB_INLINE void harmonics(T x, T y, T z, T (&basis)[kMaxRest]) {
  if constexpr (kRest >= 3) {
    basis[0] = -0.48860251f * y;
    basis[1] = 0.48860251f * z;
    basis[2] = -0.48860251f * x;
  }
  if constexpr (kRest >= 8) {
    const T xx = x * x, yy = y * y, zz = z * z;
    basis[3] = 1.09254843f * x * y;
    basis[4] = -1.09254843f * y * z;
    basis[5] = 0.31539157f * (2.0f * zz - xx - yy);
    basis[6] = -1.09254843f * x * z;
    basis[7] = 0.54627422f * (xx - yy);
    if constexpr (kRest >= 15) {
      basis[8] = -0.59004359f * y * (3.0f * xx - yy);
      basis[9] = 2.89061144f * x * y * z;
      basis[10] = -0.45704580f * y * (4.0f * zz - xx - yy);
      basis[11] = 0.37317633f * z * (2.0f * zz - 3.0f * (xx + yy));
      basis[12] = -0.45704580f * x * (4.0f * zz - xx - yy);
      basis[13] = 1.44530572f * z * (xx - yy);
      basis[14] = -0.59004359f * x * (xx - 3.0f * yy);
    }
  }
}
