// The vector arithmetic that the fused kernels share. They work on fp32 copies of one row, or of one span of it.
#pragma once

#include "cpu/fused/fused.h"
#include "cpu/simd/convert.h"

namespace fa::cpu {
namespace {

using namespace fused;

struct VectorMath {
  using Value = Floats;

  static FA_INLINE Floats exp(Floats x) {
    const Floats exponent = x * kLog2e;
    return exponent > 126.f ? splat(kInfinity) : exp2_or_zero(exponent);
  }
  static FA_INLINE Floats reciprocal(Floats x) { return 1.f / x; }
};

// Both start at column `first` of the row.
FA_ONE_COPY inline void read(const Row& row, int count, float* to, int first = 0) {
  load_row(row.address(first), row.dtype, count, to);
}
inline void write(const float* from, int count, const Row& row, int first = 0, float factor = 1.f) {
  store_row(from, count, factor, row.dtype, row.address(first));
}

// to[i] = value(i), in whole vectors.
template <class Value>
FA_INLINE void fill(float* to, int count, Value value) {
  for (int i = 0; i < count; i += kLanes) store(to + i, value(i));
}

// Combines value(i) over the first `count` elements.
template <class Value, class Combine>
FA_INLINE float reduce(int count, float neutral, Value value, Combine combine) {
  Floats even = splat(neutral), odd = even;
  int i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes)
    even = combine(even, value(i)), odd = combine(odd, value(i + kLanes));
  for (; i < count; i += kLanes) even = combine(even, lane_numbers() < count - i ? value(i) : splat(neutral));
  return across_lanes(combine(even, odd), combine)[0];
}

// Span by span, which keeps the rounding errors of a wide row small.
template <class Value>
FA_INLINE float sum_of(int count, Value value) {
  float sum = 0.f;
  for (int first = 0; first < count; first += kSpan) {
    const auto in_span = [&](int i) { return value(first + i); };
    sum += reduce(min_of(count - first, kSpan), 0.f, in_span, [](Floats a, Floats b) { return a + b; });
  }
  return sum;
}

}  // namespace
}  // namespace fa::cpu
