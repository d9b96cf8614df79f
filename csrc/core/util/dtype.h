// Element types, and their conversions for code that is not bound by arithmetic.
#pragma once

#include "core/util/portability.h"

namespace fa {

enum class DType : int32_t { kFp16, kBf16, kFp32, kE4m3, kE4m3Fnuz };

FA_INLINE constexpr bool is_fp8(DType dtype) { return dtype == DType::kE4m3 || dtype == DType::kE4m3Fnuz; }

FA_INLINE constexpr int element_bytes(DType dtype) { return dtype == DType::kFp32 ? 4 : is_fp8(dtype) ? 1 : 2; }

template <class To, class From>
FA_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

template <DType kDType>
FA_INLINE float widen(uint16_t bits) {
  static_assert(element_bytes(kDType) == 2);
  if constexpr (kDType == DType::kBf16) {
    return bit_cast<float>(uint32_t{bits} << 16);
  } else {
#if defined(__CUDA_ARCH__)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#elif defined(__HIP_DEVICE_COMPILE__)
    return bit_cast<_Float16>(bits);
#else
    const uint32_t sign = uint32_t{bits & 0x8000u} << 16;
    const uint32_t shifted = uint32_t{bits & 0x7fffu} << 13;
    if (shifted >= 0x0f800000u) return bit_cast<float>(sign | 0x7f800000u | shifted);
    return bit_cast<float>(sign | bit_cast<uint32_t>(bit_cast<float>(shifted) * 0x1p112f));
#endif
  }
}

// Rounds to nearest, ties to even.
template <DType kDType>
FA_INLINE uint16_t narrow(float value) {
  static_assert(element_bytes(kDType) == 2);
#if defined(__CUDA_ARCH__)
  uint16_t bits;
  if constexpr (kDType == DType::kBf16) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  } else {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  return bits;
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  if constexpr (kDType == DType::kBf16) {
    return value != value ? 0x7fc0 : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  } else {
#if defined(__HIP_DEVICE_COMPILE__)
    return bit_cast<uint16_t>(static_cast<_Float16>(value));
#else
    const uint32_t sign = bits >> 16 & 0x8000u;
    const uint32_t size = bits & 0x7fffffffu;
    if (size >= 0x47800000u) return sign | (size > 0x7f800000u ? 0x7e00u : 0x7c00u);
    // Adding one half leaves a subnormal's rounded mantissa in the low bits.
    if (size < 0x38800000u) return sign | (bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) & 0x7ffu);
    return sign | (size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13;
#endif
  }
#endif
}

}  // namespace fa
