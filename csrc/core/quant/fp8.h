// Scalar conversions for the two E4M3 encodings. Neither has infinities.
//
//   kE4m3      bias 7, largest 448, NaN is 0x7f with either sign
//   kE4m3Fnuz  bias 8, largest 240, NaN is 0x80, no negative zero
#pragma once

#include "core/util/dtype.h"

namespace fa {

FA_INLINE constexpr int fp8_bias(DType dtype) { return dtype == DType::kE4m3 ? 7 : 8; }
FA_INLINE constexpr float fp8_largest(DType dtype) { return dtype == DType::kE4m3 ? 448.f : 240.f; }
FA_INLINE constexpr uint8_t fp8_nan(DType dtype) { return dtype == DType::kE4m3 ? 0x7f : 0x80; }

FA_INLINE float power_of_two(int exponent) { return bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23); }

FA_INLINE float widen_fp8(DType dtype, uint8_t bits) {
  const uint32_t size = bits & 0x7fu;
  if ((dtype == DType::kE4m3 ? size : bits) == fp8_nan(dtype)) return bit_cast<float>(0x7fc00000u);
  const int bias = fp8_bias(dtype);
  const float value = size < 8 ? static_cast<float>(size) * power_of_two(-2 - bias)
                               : bit_cast<float>((size << 20) + ((127 - bias) << 23));
  return bits & 0x80 ? -value : value;
}

// Rounds to nearest, ties to even. Whatever lies past the largest value, infinity included, becomes that value.
FA_INLINE uint8_t narrow_fp8(DType dtype, float value) {
  if (value != value) return fp8_nan(dtype);
  const int bias = fp8_bias(dtype);
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t size = min_of(bits & 0x7fffffffu, bit_cast<uint32_t>(fp8_largest(dtype)));
  // Adding a power of two whose last place is the smallest subnormal leaves the rounded mantissa in the low bits.
  const uint32_t code = bit_cast<float>(size) < power_of_two(1 - bias)
                            ? bit_cast<uint32_t>(bit_cast<float>(size) + power_of_two(21 - bias)) & 0xfu
                            : (size - ((127 - bias) << 23) + 0x7ffffu + (size >> 20 & 1)) >> 20;
  return code == 0 && dtype == DType::kE4m3Fnuz ? 0 : (bits >> 24 & 0x80u) | code;
}

}  // namespace fa
