// Rounds pairs of floats to 16 bits, for results and for the operands that feed one GEMM into the next.
#pragma once

#include "amd/common/wave.hpp"

namespace fa::amd {

FA_DEVICE uint32_t low_halves(uint32_t low, uint32_t high) { return __builtin_amdgcn_perm(high, low, 0x05040100u); }
FA_DEVICE uint32_t high_halves(uint32_t low, uint32_t high) { return __builtin_amdgcn_perm(high, low, 0x07060302u); }

// Two results in a word, rounded to nearest with ties to even. NaN stays NaN.
template <DType kDType>
FA_DEVICE uint32_t pack(float low, float high) {
  if constexpr (kDType == DType::kFp16) {
    return __builtin_bit_cast(uint32_t, __builtin_convertvector((Vector<float, 2>{low, high}), Vector<_Float16, 2>));
  }
#if defined(__gfx950__)
  using Pair = __bf16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t, __builtin_convertvector((Vector<float, 2>{low, high}), Pair));
#else
  return low_halves(narrow<kDType>(low), narrow<kDType>(high));
#endif
}

// The same for a main loop. Without a bf16 conversion instruction it takes three instructions, by rounding ties away
// from zero. The NaNs that arithmetic makes, or that 16-bit inputs carry, have low bits of zero and so survive.
template <DType kDType>
FA_DEVICE uint32_t pack_operand(float low, float high) {
#if !defined(__gfx950__)
  if constexpr (kDType == DType::kBf16) {
    return high_halves(bit_cast<uint32_t>(low) + 0x8000u, bit_cast<uint32_t>(high) + 0x8000u);
  }
#endif
  return pack<kDType>(low, high);
}

}  // namespace fa::amd
