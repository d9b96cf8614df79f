// The widest vector that the including file's compiler flags allow.
//
// This header and those built on it are compiled once for each instruction set. They keep everything in an unnamed
// namespace and use no standard templates: the linker must never merge two copies of a function.
#pragma once

#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "core/util/scalar_math.h"

#define FA_UNROLL _Pragma("GCC unroll 32")
// For a large body with several callers, whose copies would only slow the build.
#define FA_ONE_COPY __attribute__((noinline))

namespace fa::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector = Floats>
FA_INLINE Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
FA_INLINE void store(void* to, Vector vector) {
  memcpy(to, &vector, sizeof vector);
}

FA_INLINE Floats splat(float value) { return value - Floats{}; }
FA_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
FA_INLINE Floats magnitudes(Floats values) { return Floats(Words(values) & 0x7fffffffu); }

FA_INLINE Ints lane_numbers() {
  Ints numbers{};
  FA_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

FA_INLINE bool any(Ints truths) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(truths));
#else
  int found = 0;
  for (int lane = 0; lane < kLanes; ++lane) found |= truths[lane];
  return found;
#endif
}

// Both give b if either is NaN.
FA_INLINE Floats greater_of(Floats a, Floats b) { return a > b ? a : b; }
FA_INLINE Floats lesser_of(Floats a, Floats b) { return a < b ? a : b; }

FA_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// The lanes of a and b in turn.
struct Zipped {
  Floats low, high;
};

FA_INLINE Zipped zip(Floats a, Floats b) {
#if defined(__AVX512F__)
  const Ints order = (lane_numbers() >> 1) + (lane_numbers() & 1) * kLanes;
  return {_mm512_permutex2var_ps(a, __m512i(order), b), _mm512_permutex2var_ps(a, __m512i(order + kLanes / 2), b)};
#elif defined(__AVX2__)
  const __m256 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
  return {_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31)};
#else
  return {Floats{a[0], b[0], a[1], b[1]}, Floats{a[2], b[2], a[3], b[3]}};
#endif
}

// Moves 32-bit words unchanged.
FA_INLINE void transpose(Floats (&square)[kLanes]) {
  FA_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Zipped pairs[kLanes / 2];
    FA_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) pairs[i] = zip(square[i], square[i + kLanes / 2]);
    FA_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = i % 2 ? pairs[i / 2].high : pairs[i / 2].low;
  }
}

// Spoils `square`.
FA_INLINE void store_transposed(Floats (&square)[kLanes], float* to, int pitch) {
  transpose(square);
  FA_UNROLL
  for (int i = 0; i < kLanes; ++i) store(to + i * pitch, square[i]);
}

// Both extents are rounded up to whole vectors.
inline void transpose(const float* from, int from_pitch, float* to, int to_pitch, int rows, int columns) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      Floats square[kLanes];
      FA_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load(from + (row + i) * from_pitch + column);
      store_transposed(square, to + column * to_pitch + row, to_pitch);
    }
  }
}

// Lane i of the result is the sum of the lanes of vectors[i], for kCount = kLanes.
template <int kCount>
FA_INLINE Floats sum_each(const Floats (&vectors)[kCount]) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    Floats folded[kCount / 2];
    FA_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      const Zipped both = zip(vectors[i], vectors[i + kCount / 2]);
      folded[i] = both.low + both.high;
    }
    return sum_each(folded);
  }
}

// Leaves the combination of all lanes in each.
template <class Combine>
FA_INLINE Floats across_lanes(Floats values, Combine combine) {
  FA_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    const Zipped both = zip(values, values);
    values = combine(both.low, both.high);
  }
  return values;
}

// 2^x = power * (1 + excess), within 1e-7, for |x| up to 126.
struct Exponential {
  Floats power, excess;
};

FA_INLINE Exponential split_exp2(Floats x) {
  // The sum holds the nearest integer's biased exponent in its low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  Floats series = multiply_add(splat(1.32647269e-3f), fraction, splat(9.67151266e-3f));
  series = multiply_add(series, fraction, splat(5.55073374e-2f));
  series = multiply_add(series, fraction, splat(0.240222421f));
  series = multiply_add(series, fraction, splat(0.693146978f));
  return {Floats(Words(rounded) << 23), series * fraction};
}

// Smaller probabilities become 0, because subnormal products cost some processors a hundred cycles.
constexpr float kLeastExponent = -80.f;

// For x <= 0 or NaN.
FA_INLINE Floats exp2_or_zero(Floats x) {
  const Exponential parts = split_exp2(x);
  return x < kLeastExponent ? Floats{} : multiply_add(parts.power, parts.excess, parts.power);
}

// Within 2e-7, for a positive normal number. A NaN stays one.
FA_INLINE Floats log2_of(Floats x) {
  constexpr int kRootOfAHalf = 0x3f3504f3;
  const Ints exponent = Ints(Words(x) - kRootOfAHalf) >> 23;
  const Floats mantissa = Floats(Words(x) - (Words(exponent) << 23));
  const Floats ratio = (mantissa - 1.f) / (mantissa + 1.f), square = ratio * ratio;
  const Floats series = ((square * (1.f / 7) + 1.f / 5) * square + 1.f / 3) * square + 1.f;
  return x == x ? to_floats(exponent) + series * ratio * (2 * kLog2e) : x;
}

// From e^2x - 1, which keeps its relative accuracy near zero.
FA_INLINE Floats tanh_of(Floats x) {
  const Exponential parts = split_exp2(lesser_of(splat(40.f), greater_of(splat(-40.f), x * (2 * kLog2e))));
  const Floats grown = multiply_add(parts.power, parts.excess, parts.power - 1.f);
  return grown / (grown + 2.f);
}

}  // namespace
}  // namespace fa::cpu
