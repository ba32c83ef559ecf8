// A row of SIMD lanes, as wide as the instruction set that this file is compiled for.
// Include it before the shared headers, whose templates must see these overloads.
#pragma once
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <cstdint>
#include <cstring>
#include <utility>

#include "../common/portable.h"

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Lanes = float __attribute__((vector_size(4 * kLanes)));
using IntLanes = int __attribute__((vector_size(4 * kLanes)));  // a comparison gives -1 or 0 in each lane

SB_INLINE Lanes load_lanes(const float* from) {
  Lanes values;
  std::memcpy(&values, from, sizeof values);
  return values;
}
SB_INLINE void store_lanes(Lanes values, float* to) { std::memcpy(to, &values, sizeof values); }
SB_INLINE Lanes to_float(IntLanes x) { return __builtin_convertvector(x, Lanes); }
SB_INLINE IntLanes to_int(Lanes x) { return __builtin_convertvector(x, IntLanes); }

SB_INLINE IntLanes lane_numbers() {
  IntLanes numbers{};
  SB_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// One bit for each lane.
SB_INLINE unsigned bits_of(IntLanes condition) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(condition));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(condition));
#elif defined(__SSE2__)
  return _mm_movemask_ps(__m128(condition));
#else
  return vaddvq_s32(int32x4_t(condition & IntLanes{1, 2, 4, 8}));
#endif
}
SB_INLINE bool any_of(IntLanes condition) { return bits_of(condition) != 0; }

SB_INLINE Lanes square_root(Lanes x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#else
  return Lanes(vsqrtq_f32(float32x4_t(x)));
#endif
}

// For |x| below 2^31; beyond it the result is far from zero but not the floor.
SB_INLINE Lanes round_down(Lanes x) {
  const Lanes truncated = to_float(to_int(x));
  return truncated > x ? truncated - 1.0f : truncated;
}

// 2^n times a polynomial in the remainder, within 3e-7 of the true value. NaN stays NaN.
SB_INLINE Lanes exponential(Lanes x) {
  const Lanes power = x * 1.44269504f;
#if defined(__AVX512F__)
  const Lanes whole = _mm512_maskz_roundscale_ps(0xFFFF, power, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  const Lanes f = power - whole;
#else
  constexpr float kRounder = 12582912.0f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  const Lanes above = power < -126.0f ? filled<Lanes>(-126.0f) : power;
  const Lanes held = above > 126.0f ? filled<Lanes>(126.0f) : above;
  const Lanes shifted = held + kRounder, f = held - (shifted - kRounder);
#endif
  const Lanes fraction =
      1.0f + f * (0.69314697f + f * (0.24022242f + f * (0.05550733f + f * (0.00967151f + f * 0.00132647f))));
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xFFFF, fraction, whole);
#else
  return fraction * Lanes((IntLanes(shifted) + 127) << 23);
#endif
}

// For positive, finite x: the exponent, and a series for a mantissa between sqrt(1/2) and sqrt(2).
SB_INLINE Lanes logarithm(Lanes x) {
  const IntLanes exponent = (IntLanes(x) - 0x3F3504F3) >> 23;
  const Lanes mantissa = Lanes(IntLanes(x) - (exponent << 23));
  const Lanes s = (mantissa - 1.0f) / (mantissa + 1.0f), ss = s * s;
  return 0.69314718f * to_float(exponent) + s * (2.0f + ss * (2.0f / 3 + ss * (2.0f / 5 + ss * (2.0f / 7))));
}

template <class Value>
SB_INLINE Lanes pixel_at(const Value* values, int width, int stride, Lanes column, Lanes row, IntLanes inside) {
  if (!any_of(inside)) return Lanes{};
  const IntLanes offsets = (to_int(inside ? row : Lanes{}) * width + to_int(inside ? column : Lanes{})) * stride;
  Lanes result{};
  SB_UNROLL for (int lane = 0; lane < kLanes; ++lane) result[lane] = float(values[offsets[lane]]);
  return inside ? result : Lanes{};
}

// The even (kFirst = 0) or odd lanes of a, then those of b.
template <int kFirst, int... kLane>
SB_INLINE Lanes every_other(Lanes a, Lanes b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(a, b, IntLanes{(2 * kLane + kFirst)...});
#endif
}
SB_INLINE Lanes evens(Lanes a, Lanes b) { return every_other<0>(a, b, std::make_integer_sequence<int, kLanes>()); }
SB_INLINE Lanes odds(Lanes a, Lanes b) { return every_other<1>(a, b, std::make_integer_sequence<int, kLanes>()); }

// Lane i of the result is the sum of all the lanes of rows[i].
template <int kRows = kLanes>
SB_INLINE Lanes sum_each(const Lanes* rows) {
  if constexpr (kRows == 1) {
    return rows[0];
  } else {
    const Lanes a = sum_each<kRows / 2>(rows), b = sum_each<kRows / 2>(rows + kRows / 2);
    return evens(a, b) + odds(a, b);
  }
}

SB_INLINE void transpose(Lanes (&square)[kLanes]) {
  SB_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Lanes next[kLanes];
    SB_UNROLL for (int k = 0; k < kLanes / 2; ++k) {
      next[k] = evens(square[2 * k], square[2 * k + 1]);
      next[k + kLanes / 2] = odds(square[2 * k], square[2 * k + 1]);
    }
    SB_UNROLL for (int k = 0; k < kLanes; ++k) square[k] = next[k];
  }
}
