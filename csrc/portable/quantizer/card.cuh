// The instructions that the quantizer spells differently on each card.
#pragma once

#include <cuda_runtime.h>

#include "core/quant/quantize.h"
#include "portable/lanes.cuh"
#if !defined(__HIP__)
#include "nvidia/common/ptx.cuh"
#endif

#define FA_QUANTIZER __device__ inline __attribute__((always_inline))

#if defined(__HIP__)
#define FA_PARAMETER const
#else
// Lets a kernel index its parameters at run time without copying them to local memory.
#define FA_PARAMETER const __grid_constant__
#endif

#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
#define FA_AMD_FP8
#endif

namespace fa::portable {

// Cards without FP8 products never launch the quantizer, so its kernels are left empty for them.
#if defined(FA_AMD_FP8) || __CUDA_ARCH__ >= 890
constexpr bool kCardHasFp8 = true;
#else
constexpr bool kCardHasFp8 = false;
#endif

#if defined(__gfx950__)
constexpr bool kCardHasMxfp4 = true;
#else
constexpr bool kCardHasMxfp4 = false;
#endif

#if defined(__gfx942__)
constexpr DType kCardFp8 = DType::kE4m3Fnuz;
#else
constexpr DType kCardFp8 = DType::kE4m3;
#endif

#if defined(__GFX12__)
constexpr RowOrder kCardRowOrder = RowOrder::kWmma;
#elif defined(__HIP__)
constexpr RowOrder kCardRowOrder = RowOrder::kMfma;
#else
constexpr RowOrder kCardRowOrder = RowOrder::kWgmma;
#endif

template <class Element, int kCount>
struct alignas(min_of<size_t>(sizeof(Element) * kCount, 16)) Several {
  Element value[kCount];
};

using FourWords = Several<uint32_t, 4>;
using FourFloats = Several<float, 4>;

// `readable` is any address that may be read.
FA_QUANTIZER FourWords load_or_zeros(const FourWords* address, bool wanted,
                                     [[maybe_unused]] const FourWords* readable) {
  FourWords words{};
#if defined(__HIP__)
  // Behind a branch of its own, a load may wait for the one before. A mask that clang could see would become a branch.
  uint32_t mask = wanted ? ~0u : 0u;
  asm("" : "+v"(mask));
  words = *(wanted ? address : readable);
#pragma unroll
  for (uint32_t& word : words.value) word &= mask;
#else
  if (wanted) words = *address;
#endif
  return words;
}

// What the compiler derives from the result, it cannot compute ahead of a loop and hold in registers.
FA_QUANTIZER int opaque(int value) {
#if defined(__HIP__)
  asm volatile("" : "+v"(value));
#else
  value = __shfl_xor_sync(0xffffffffu, value, 0);
#endif
  return value;
}

// Asks for a line of kLineBytes in L2, on cards that can.
constexpr int kLineBytes = 128;
FA_QUANTIZER void prefetch([[maybe_unused]] const void* address) {
#if !defined(__HIP__)
  nvidia::prefetch_into_l2(address);
#endif
}

// Each hexadecimal digit of kChoice picks one of the 8 bytes of (low, high).
template <uint32_t kChoice>
FA_QUANTIZER uint32_t pick_bytes(uint32_t low, uint32_t high) {
#if defined(__HIP__)
  return __builtin_amdgcn_perm(
      high, low, (kChoice & 7) | (kChoice & 0x70) << 4 | (kChoice & 0x700) << 8 | (kChoice & 0x7000) << 12);
#else
  return __byte_perm(low, high, kChoice);
#endif
}

// As narrow_fp8(kCardFp8, ...), for values that are NaN or within the encoding's range.
FA_QUANTIZER uint32_t narrow_four(float a, float b, float c, float d) {
#if defined(FA_AMD_FP8)
  return __builtin_amdgcn_cvt_pk_fp8_f32(c, d, __builtin_amdgcn_cvt_pk_fp8_f32(a, b, 0, false), true);
#elif __CUDA_ARCH__ >= 890
  uint16_t low, high;
  uint32_t word;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
  return word;
#else
  return narrow_fp8(kCardFp8, a) | narrow_fp8(kCardFp8, b) << 8 | narrow_fp8(kCardFp8, c) << 16 |
         narrow_fp8(kCardFp8, d) << 24;
#endif
}

// A code's exponent and mantissa, moved into a float's, give its value times a power of two, subnormals included.
FA_QUANTIZER FourFloats widen_four_by_bits(DType dtype, uint32_t word) {
  FourFloats wide;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int32_t code = static_cast<int8_t>(word >> 8 * i);
    const bool nan = (code & (dtype == DType::kE4m3 ? 0x7f : 0xff)) == fp8_nan(dtype);
    const float value = bit_cast<float>(static_cast<uint32_t>(code) << 20 & 0x87f00000u);
    wide.value[i] = value * (nan ? kNanScale : power_of_two(127 - fp8_bias(dtype)));
  }
  return wide;
}

// From kCardFp8.
FA_QUANTIZER FourFloats widen_four(uint32_t word) {
#if defined(FA_AMD_FP8)
  const auto low = __builtin_amdgcn_cvt_pk_f32_fp8(word, false), high = __builtin_amdgcn_cvt_pk_f32_fp8(word, true);
  return {{low[0], low[1], high[0], high[1]}};
#elif __CUDA_ARCH__ >= 890
  uint32_t low, high;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(low) : "h"(static_cast<uint16_t>(word)));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(high) : "h"(static_cast<uint16_t>(word >> 16)));
  return {{widen<DType::kFp16>(low), widen<DType::kFp16>(low >> 16), widen<DType::kFp16>(high),
           widen<DType::kFp16>(high >> 16)}};
#else
  return widen_four_by_bits(kCardFp8, word);
#endif
}

}  // namespace fa::portable
