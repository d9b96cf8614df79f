// MFMAs on 16-bit operands, and their lane layouts.
//
// mfma() adds A (32 x 16) times B (16 x 32) to a 32 x 32 accumulator. With m = lane % 32 and half = lane / 32:
//   A            a lane holds row m,    8 of the 16 terms of the sum;
//   B            a lane holds column m, the same 8 terms;
//   accumulator  a lane holds column m, and in its element e the row accumulator_row(e) + 4 * half.
// Which terms a half holds is free, if A and B agree. So elements 8t to 8t + 7 of an accumulator, once rounded, are the
// operand for rows 16t to 16t + 15 with no exchange between lanes; MnMajorTile deals the other operand to match.
#pragma once

#include "amd/cdna/arch.hpp"
#include "amd/common/pack.hpp"

namespace fa::cdna {

using Fragment = Words<4>;
using Accumulator = Vector<float, 16>;

constexpr int kMfmaRows = 32, kMfmaDepth = 16, kAccumulatorSize = 16;
// The machine instructions in one mfma().
constexpr int kMfmaParts = kCdna4 ? 1 : 2;

FA_DEVICE uint32_t lane_column() { return lane_index() % 32; }
FA_DEVICE uint32_t lane_half() { return lane_index() / 32; }
FA_INLINE constexpr int accumulator_row(int element) { return element / 4 * 8 + element % 4; }

namespace detail {

template <DType kDType, template <ck_tile::WGAttrCtlEnum> class Fp16, template <ck_tile::WGAttrCtlEnum> class Bf16,
          class Sum, class Operand>
FA_DEVICE void multiply(Sum& sum, Operand a, Operand b) {
  constexpr auto kBuiltin = ck_tile::WGAttrCtlEnum::Default_;
  using Instruction = std::conditional_t<kDType == DType::kFp16, Fp16<kBuiltin>, Bf16<kBuiltin>>;
  Instruction{}(sum, __builtin_bit_cast(typename Instruction::AVecType, a),
                __builtin_bit_cast(typename Instruction::BVecType, b));
}

}  // namespace detail

// One machine instruction of an mfma(), for schedules that place other work between them.
template <DType kDType>
FA_DEVICE void mfma_part(Accumulator& sum, Fragment a, Fragment b, int part) {
  using namespace ck_tile;
  if constexpr (kCdna4) {
    cdna::detail::multiply<kDType, WarpGemmAttributeMfmaImplF16F16F32M32N32K16,
                           WarpGemmAttributeMfmaImplBf16Bf16F32M32N32K16>(sum, a, b);
  } else {
    cdna::detail::multiply<kDType, WarpGemmAttributeMfmaImplF16F16F32M32N32K8,
                           WarpGemmAttributeMfmaImplBf16Bf16F32M32N32K8>(sum, part ? a.hi : a.lo, part ? b.hi : b.lo);
  }
}

template <DType kDType>
FA_DEVICE void mfma(Accumulator& sum, Fragment a, Fragment b) {
  unrolled<kMfmaParts>([&](int part) FA_LAMBDA { mfma_part<kDType>(sum, a, b, part); });
}

// A (16 x 32) times B (32 x 16). A lane holds row or column lane % 16, and in element e of the sum the row
// 4 * (lane / 16) + e.
template <DType kDType>
FA_DEVICE void mfma_16x16(Vector<float, 4>& sum, Fragment a, Fragment b) {
  using namespace ck_tile;
  if constexpr (kCdna4) {
    cdna::detail::multiply<kDType, WarpGemmAttributeMfmaImplF16F16F32M16N16K32,
                           WarpGemmAttributeMfmaImplBf16Bf16F32M16N16K32>(sum, a, b);
  } else {
    unrolled<2>([&](int part) FA_LAMBDA {
      cdna::detail::multiply<kDType, WarpGemmAttributeMfmaImplF16F16F32M16N16K16,
                             WarpGemmAttributeMfmaImplBf16Bf16F32M16N16K16>(sum, part ? a.hi : a.lo,
                                                                            part ? b.hi : b.lo);
    });
  }
}

}  // namespace fa::cdna
