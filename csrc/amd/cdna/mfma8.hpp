// Matrix instructions on operands below 16 bits (gfx942 and gfx950), and the rounding to E4M3 that feeds them.
//
// Each adds A (32 x 64) times B (64 x 32) to an accumulator laid out as in mfma.hpp. With m = lane % 32 and
// half = lane / 32, a lane holds row m of A, column m of B, and of both these terms of the sum:
//   E4M3, INT8   16 * half + (0..15) in .lo, and 32 + 16 * half + (0..15) in .hi;
//   E2M1         32 * half + (0..31), the even term in a byte's low bits. Its own exponent scales just those.
// Which terms a half holds is free, if A and B agree. So the 16 elements of an accumulator, once rounded, are .lo or
// .hi with no exchange between lanes; permuted_row() orders the other operand to match.
//
// E4M3 is kNativeFp8: FNUZ, up to 240, on gfx942; OCP, up to 448, on gfx950.
#pragma once

#include "amd/cdna/mfma.hpp"
#include "amd/common/fp8.hpp"

namespace fa::cdna {

enum class Factor { kE4m3, kInt8 };

using ByteFragment = Words<8>;
using IntAccumulator = Vector<int32_t, 16>;
template <Factor kFactor>
using AccumulatorOf = std::conditional_t<kFactor == Factor::kInt8, IntAccumulator, Accumulator>;

constexpr int kMfma8Depth = 64;
// The machine instructions in one mfma8(). Part p takes the p-th equal share of a lane's bytes.
template <Factor kFactor>
constexpr int kMfma8Parts = !kCdna4 ? 4 : (kFactor == Factor::kInt8 ? 2 : 1);

FA_DEVICE ByteFragment join(Fragment low, Fragment high) {
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}

namespace detail {

template <template <ck_tile::WGAttrCtlEnum> class Wrapper, class Sum, class Operand>
FA_DEVICE void multiply_bytes(Sum& sum, Operand a, Operand b) {
  using Instruction = Wrapper<ck_tile::WGAttrCtlEnum::Default_>;
  Instruction{}(sum, __builtin_bit_cast(typename Instruction::AVecType, a),
                __builtin_bit_cast(typename Instruction::BVecType, b));
}

}  // namespace detail

// One machine instruction of an mfma8(), for schedules that place other work between them.
template <Factor kFactor>
FA_DEVICE void mfma8_part(AccumulatorOf<kFactor>& sum, ByteFragment a, ByteFragment b, int part) {
  using namespace ck_tile;
  if constexpr (!kCdna4) {
    const Words<2> a_part{a[2 * part], a[2 * part + 1]}, b_part{b[2 * part], b[2 * part + 1]};
    if constexpr (kFactor == Factor::kInt8) {
      cdna::detail::multiply_bytes<WarpGemmAttributeMfmaImpl_i32_32x32x16_i8>(sum, a_part, b_part);
    } else {
      cdna::detail::multiply_bytes<WarpGemmAttributeMfmaImpl_f32_32x32x16_fp8_fp8>(sum, a_part, b_part);
    }
  } else if constexpr (kFactor == Factor::kE4m3) {
    cdna::detail::multiply_bytes<WarpGemmAttributeMfmaImpl_f32_32x32x64_fp8_fp8>(sum, a, b);
  } else {
#if defined(__gfx950__)
    // ck_tile's wrapper of this instruction does not compile.
    using Bytes = Vector<int32_t, 4>;
    sum = __builtin_amdgcn_mfma_i32_32x32x32_i8(Bytes(part ? a.hi : a.lo), Bytes(part ? b.hi : b.lo), sum, 0, 0, 0);
#endif
  }
}

template <Factor kFactor>
FA_DEVICE void mfma8(AccumulatorOf<kFactor>& sum, ByteFragment a, ByteFragment b) {
  unrolled<kMfma8Parts<kFactor>>([&](int part) FA_LAMBDA { mfma8_part<kFactor>(sum, a, b, part); });
}

// gfx950 only. A lane's terms are multiplied by 2^(e - 127), where e is byte kByte of its exponents; 255 is NaN.
template <int kByteA = 0, int kByteB = 0>
FA_DEVICE void mfma_mxfp4(Accumulator& sum, Fragment a, uint32_t a_exponents, Fragment b, uint32_t b_exponents) {
#if defined(__gfx950__)
  constexpr int kE2m1 = 4;
  using Operand = Vector<int32_t, 8>;
  sum = __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(Operand(join(a, {})), Operand(join(b, {})), sum, kE2m1, kE2m1,
                                                        kByteA, a_exponents, kByteB, b_exponents);
#endif
}

// gfx950 only. mfma8() on E4M3, with each row of A and column of B multiplied by 2^(e - 127). Both of its lanes hold e
// in their low byte.
FA_DEVICE void mfma8_scaled(Accumulator& sum, ByteFragment a, uint32_t a_exponent, ByteFragment b,
                            uint32_t b_exponent) {
#if defined(__gfx950__)
  constexpr int kE4m3 = 0;
  using Operand = Vector<int32_t, 8>;
  sum = __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(Operand(a), Operand(b), sum, kE4m3, kE4m3, 0, a_exponent, 0,
                                                        b_exponent);
#endif
}

// gfx950 only. pack_e4m3() after a division by a power of two, which takes no more instructions.
FA_DEVICE uint32_t pack_e4m3_divided(float first, float second, float third, float fourth, float divisor) {
#if defined(__gfx950__)
  using Halves = Vector<int16_t, 2>;
  const Halves unset = __builtin_shufflevector(Halves{}, Halves{}, -1, -1);
  const Halves low = __builtin_amdgcn_cvt_scalef32_pk_fp8_f32(unset, first, second, divisor, false);
  return __builtin_bit_cast(uint32_t, __builtin_amdgcn_cvt_scalef32_pk_fp8_f32(low, third, fourth, divisor, true));
#else
  return 0;
#endif
}

}  // namespace fa::cdna
