// The running scale under which the backward pass rounds one row of P or dS to E4M3.
//
// Both lie far below E4M3's range on long rows or under a small dout, and their largest entry is not known beforehand.
// So a row that owns a sum keeps a power of two, as the online softmax keeps a maximum. For each block of streamed
// rows, whose pack by columns has `column_scale`, and with `peak` the largest magnitude among the row's values:
//
//   if (scale.outgrown(peak, column_scale)) sum *= scale.grow(peak, column_scale);
//   sum += round(value * scale.multiplier(column_scale)) * stored_column;
//
// The gradient is sum * scale.unit(). Lanes that share a row must pass the same peak to grow().
#pragma once

#include "core/quant/fp8.h"
#include "core/util/scalar_math.h"

namespace fa {

template <DType kFp8>
class GradientScale {
 public:
  // A normal power of two, so that a zero stays a zero.
  FA_INLINE float multiplier(float column_scale) const {
    return power_of_two(bounded(exponent_ + exponent_of(column_scale)));
  }

  // False for a NaN, which the rounding passes on.
  FA_INLINE bool outgrown(float peak, float column_scale) const {
    return peak * multiplier(column_scale) > fp8_largest(kFp8);
  }

  // Restores the headroom above this peak, outgrown or not, and returns the factor for the sum so far.
  FA_INLINE float grow(float peak, float column_scale) {
    const int before = exponent_;
    if (peak > 0.f) exponent_ = min_of(before, bounded(kPeakExponent - exponent_of(peak) - exponent_of(column_scale)));
    return power_of_two(max_of(exponent_ - before, -127));
  }

  FA_INLINE float unit() const { return power_of_two(-exponent_); }

 private:
  // A peak may grow 7 to 15 times before it is outgrown. With a quarter of that, one of 32 rows of normal scores would
  // be outgrown in every third block.
  static constexpr int kPeakExponent = kFp8 == DType::kE4m3 ? 5 : 4;
  static constexpr int kExponentLimit = 126;

  FA_INLINE static int exponent_of(float positive) {
    return static_cast<int>(bit_cast<uint32_t>(positive) >> 23) - 127;
  }
  FA_INLINE static int bounded(int exponent) { return clamp_to(exponent, -kExponentLimit, +kExponentLimit); }

  int exponent_ = kExponentLimit;
};

}  // namespace fa
