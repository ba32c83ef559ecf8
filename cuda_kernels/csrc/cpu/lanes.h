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

constexpr unsigned kEveryLaneBit = (1u << kLanes) - 1;

using Lanes = float __attribute__((vector_size(4 * kLanes)));
using IntLanes = int __attribute__((vector_size(4 * kLanes)));  // a comparison gives -1 or 0 in each lane
using UnsignedLanes = unsigned __attribute__((vector_size(4 * kLanes)));

SB_INLINE Lanes load_lanes(const float* from) {
  Lanes values;
  std::memcpy(&values, from, sizeof values);
  return values;
}
// Reads no more than `count` values. The other lanes are 0.
SB_INLINE Lanes load_some(const float* from, Index count) {
  if (count >= kLanes) return load_lanes(from);
  float values[kLanes] = {};
  std::memcpy(values, from, count * sizeof(float));
  return load_lanes(values);
}
SB_INLINE void store_lanes(Lanes values, float* to) { std::memcpy(to, &values, sizeof values); }
SB_INLINE Lanes to_float(IntLanes x) { return __builtin_convertvector(x, Lanes); }
SB_INLINE IntLanes to_int(Lanes x) { return __builtin_convertvector(x, IntLanes); }

// x86 has these as one instruction, down to what they do with NaN, but GCC misses that when the bound is a constant.
#if defined(__AVX512F__)
template <> SB_INLINE Lanes at_least(Lanes x, Lanes bound) { return _mm512_maskz_max_ps(0xFFFF, x, bound); }
template <> SB_INLINE Lanes at_most(Lanes x, Lanes bound) { return _mm512_maskz_min_ps(0xFFFF, x, bound); }
#elif defined(__AVX2__)
template <> SB_INLINE Lanes at_least(Lanes x, Lanes bound) { return _mm256_max_ps(x, bound); }
template <> SB_INLINE Lanes at_most(Lanes x, Lanes bound) { return _mm256_min_ps(x, bound); }
#elif defined(__SSE2__)
template <> SB_INLINE Lanes at_least(Lanes x, Lanes bound) { return _mm_max_ps(x, bound); }
template <> SB_INLINE Lanes at_most(Lanes x, Lanes bound) { return _mm_min_ps(x, bound); }
#endif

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

SB_INLINE Lanes round_down(Lanes x) {
#if defined(__AVX512F__)
  return _mm512_maskz_roundscale_ps(0xFFFF, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_floor_ps(x);
#elif defined(__SSE2__)
  constexpr float kAllWhole = 8388608.0f;  // from 2^23 on, floats have no fraction
  const Lanes truncated = magnitude(x) < kAllWhole ? to_float(to_int(x)) : x;
  return truncated > x ? truncated - 1.0f : truncated;
#else
  return Lanes(vrndmq_f32(float32x4_t(x)));
#endif
}

// No less than the square root of x > 0, and at most 0.02% more.
SB_INLINE Lanes generous_root(Lanes x) {
#if defined(__AVX512F__)
  return 1.0001f * x * _mm512_maskz_rsqrt14_ps(0xFFFF, x);
#else
  return square_root(x);
#endif
}

constexpr float kRounder = 12582912.0f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits

// 2^n times a polynomial in the remainder, within 3e-7 of the true value. NaN stays NaN.
SB_INLINE Lanes exponential(Lanes x) {
  const Lanes power = x * 1.44269504f;
#if defined(__AVX512F__)
  const Lanes whole = _mm512_maskz_roundscale_ps(0xFFFF, power, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  const Lanes f = power - whole;
#else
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

// 2^x within 4e-6, for x from -126 to 126 only. This is the inner loop of blending, so it has no more than that needs.
SB_INLINE Lanes two_to_the(Lanes x) {
#if defined(__AVX512F__)
  const Lanes f = _mm512_maskz_reduce_ps(0xFFFF, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  const Lanes shifted = (x - 0.5f) + kRounder, f = x - (shifted - kRounder);
#endif
  const Lanes fraction = 1.0f + f * (0.69304484f + f * (0.24128021f + f * (0.05224248f + f * 0.01342668f)));
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xFFFF, fraction, x);
#else
  return Lanes(UnsignedLanes(fraction) + (UnsignedLanes(shifted) << 23));
#endif
}

// For positive, finite x: the exponent, and a series for a mantissa between sqrt(1/2) and sqrt(2).
SB_INLINE Lanes logarithm(Lanes x) {
  const IntLanes exponent = (IntLanes(x) - 0x3F3504F3) >> 23;
  const Lanes mantissa = Lanes(IntLanes(x) - (exponent << 23));
  const Lanes s = (mantissa - 1.0f) / (mantissa + 1.0f), ss = s * s;
  return 0.69314718f * to_float(exponent) + s * (2.0f + ss * (2.0f / 3 + ss * (2.0f / 5 + ss * (2.0f / 7))));
}

// The 32 bits at kStride * offsets bytes from `base` where `wanted`, and `otherwise` elsewhere.
template <int kStride>
SB_INLINE IntLanes gather(const void* base, IntLanes offsets, IntLanes wanted, IntLanes otherwise) {
#if defined(__AVX512F__)
  return IntLanes(_mm512_mask_i32gather_epi32(__m512i(otherwise), bits_of(wanted), __m512i(offsets), base, kStride));
#elif defined(__AVX2__)
  const int* words = static_cast<const int*>(base);
  return IntLanes(_mm256_mask_i32gather_epi32(__m256i(otherwise), words, __m256i(offsets), __m256i(wanted), kStride));
#else
  int words[kLanes];
  SB_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    words[lane] = otherwise[lane];
    if (wanted[lane]) {
      std::memcpy(words + lane, static_cast<const char*>(base) + Index(offsets[lane]) * kStride, sizeof(int));
    }
  }
  return IntLanes{words[0], words[1], words[2], words[3]};
#endif
}

SB_INLINE IntLanes pixel_number(int width, Lanes u, Lanes v, IntLanes inside) {
  return to_int(inside ? v : Lanes{}) * width + to_int(inside ? u : Lanes{});
}

SB_INLINE Lanes pixel_at(const float* image, int width, Lanes u, Lanes v, IntLanes inside) {
  return Lanes(gather<sizeof(float)>(image, pixel_number(width, u, v, inside), inside, IntLanes{}));
}

// A pixel is read as four bytes, except the last, which has nothing after it.
SB_INLINE Vec3<Lanes> color_at(const unsigned char* image, int width, int height, Lanes u, Lanes v, IntLanes inside) {
  const IntLanes offsets = 3 * pixel_number(width, u, v, inside);
  const int last = 3 * (width * height - 1), last_color = image[last] | image[last + 1] << 8 | image[last + 2] << 16;
  const IntLanes packed = gather<1>(image, offsets, inside && offsets != last, IntLanes{} + last_color);
  return {to_float(packed & 255), to_float(packed >> 8 & 255), to_float(packed >> 16 & 255)};
}

// Lane i of the result is lane Pattern::source(i) of a followed by b.
template <class Pattern, int... kLane>
SB_INLINE Lanes shuffled(Lanes a, Lanes b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, IntLanes{Pattern::source(kLane)...});
#endif
}
template <class Pattern>
SB_INLINE Lanes shuffled(Lanes a, Lanes b) {
  return shuffled<Pattern>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Lanes from half kHalfOfA (0 is the lower) of a and half kHalfOfB of b, in turns.
template <int kHalfOfA, int kHalfOfB>
struct Zipped {
  static constexpr int source(int lane) {
    return lane / 2 + (lane % 2 ? kLanes + kHalfOfB * kLanes / 2 : kHalfOfA * kLanes / 2);
  }
};
// Every other lane of a, from kFirstOfA, and then of b.
template <int kFirstOfA, int kFirstOfB>
struct Unzipped {
  static constexpr int source(int lane) { return 2 * lane + (lane < kLanes / 2 ? kFirstOfA : kFirstOfB); }
};
template <int kBy>
struct Rotated {
  static constexpr int source(int lane) { return (lane + kLanes - kBy) % kLanes; }
};

// Each lane takes the value of the one before it, and the first takes the value of the last.
SB_INLINE Lanes shifted_up(Lanes x) { return shuffled<Rotated<1>>(x, x); }

// The least of the lanes, in every lane.
template <int kGap = kLanes / 2>
SB_INLINE IntLanes least(IntLanes x) {
  if constexpr (kGap == 0) {
    return x;
  } else {
    return least<kGap / 2>(at_most(x, IntLanes(shuffled<Rotated<kGap>>(Lanes(x), Lanes(x)))));
  }
}

// Lane i of the result is the sum of all the lanes of rows[i].
template <int kRows = kLanes>
SB_INLINE Lanes sum_each(const Lanes* rows) {
  if constexpr (kRows == 1) {
    return rows[0];
  } else {
    const Lanes a = sum_each<kRows / 2>(rows), b = sum_each<kRows / 2>(rows + kRows / 2);
    return shuffled<Unzipped<0, 0>>(a, b) + shuffled<Unzipped<1, 1>>(a, b);
  }
}

// A perfect shuffle of n values moves the one at i to 2 i mod (n - 1). So log2(kLanes) of them turn kLanes rows of any
// width into columns, for one shuffle a set of lanes each, and as many of their inverse turn them back.
template <int kWidth, int... k>
SB_INLINE void riffle(Lanes (&sets)[kWidth], std::integer_sequence<int, k...>) {
  const Lanes next[] = {shuffled<Zipped<k % 2, (kWidth + k) % 2>>(sets[k / 2], sets[(kWidth + k) / 2])...};
  ((sets[k] = next[k]), ...);
}
template <int kWidth, int... k>
SB_INLINE void unriffle(Lanes (&sets)[kWidth], std::integer_sequence<int, k...>) {
  const Lanes next[] = {
      shuffled<Unzipped<2 * k / kWidth, (2 * k + 1) / kWidth>>(sets[2 * k % kWidth], sets[(2 * k + 1) % kWidth])...};
  ((sets[k] = next[k]), ...);
}
template <int kWidth>
SB_INLINE void rows_to_columns(Lanes (&sets)[kWidth]) {
  SB_UNROLL for (int round = 1; kWidth > 1 && round < kLanes; round *= 2) {
    riffle(sets, std::make_integer_sequence<int, kWidth>());
  }
}
template <int kWidth>
SB_INLINE void columns_to_rows(Lanes (&sets)[kWidth]) {
  SB_UNROLL for (int round = 1; kWidth > 1 && round < kLanes; round *= 2) {
    unriffle(sets, std::make_integer_sequence<int, kWidth>());
  }
}
