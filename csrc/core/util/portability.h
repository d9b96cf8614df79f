// The few spellings that differ between g++, nvcc and hipcc, and small integer helpers.
#pragma once

#include <stdint.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define FA_INLINE __attribute__((host)) __attribute__((device)) inline __attribute__((always_inline))
#else
#define FA_INLINE inline __attribute__((always_inline))
#endif
#define FA_INLINE_LAMBDA __attribute__((always_inline))

namespace fa {

template <class T>
FA_INLINE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FA_INLINE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FA_INLINE constexpr T clamp_to(T value, T low, T high) {
  return min_of(max_of(value, low), high);
}

template <class T>
FA_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FA_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace fa
