// WMMA, its lane layouts on gfx11 and gfx12, and the rounding that feeds one GEMM into the next.
//
// wmma() adds A (16 x 16) times B (16 x 16) to an accumulator. With n = lane % 16 and half = lane / 16:
//   A, B         a lane holds row n of A and column n of B. On gfx12 it has terms 8 * half to 8 * half + 7 of the sum.
//                On gfx11 it has all 16, so the two halves hold the same.
//   accumulator  a lane holds column n, and in its element e the row 8 * half + e.
// gfx11 really puts row 2 * e + half there. OperandTile deals A's rows to the lanes in the order that makes up for it.
#pragma once

#include "amd/common/pack.hpp"
// After the above, which prepares Composable Kernel's core.
#include <ck_tile/ops/gemm/warp/warp_gemm_attribute_wmma_impl.hpp>
#include <ck_tile/ops/gemm/warp/warp_gemm_attribute_wmma_impl_16bit_traits.hpp>
#include <ck_tile/ops/gemm/warp/warp_gemm_attribute_wmma_impl_8bit_traits.hpp>

namespace fa::rdna {

using namespace amd;

// The host pass of a compile sees gfx12's value, so launchers must not depend on it.
#if defined(__GFX11__)
constexpr bool kGfx11 = true;
#else
constexpr bool kGfx11 = false;
#endif
constexpr int kLanes = 32, kLdsBytes = 64 * 1024;
constexpr int kWmmaRows = 16, kAccumulatorSize = 8;

// The fragments that a GEMM usually reads ahead of its WMMAs, which take twice as long on gfx11.
constexpr int kReadAhead = kGfx11 ? 2 : 4;

using Fragment = Words<kGfx11 ? 8 : 4>;
using Accumulator = Vector<float, kAccumulatorSize>;

// Unlike wave_index(), this lets the compiler work out a lane's addresses once, before a loop.
FA_DEVICE uint32_t wave_of_lane() { return thread_index() / kLanes; }
FA_DEVICE uint32_t lane_column() { return lane_index() % kWmmaRows; }
FA_DEVICE uint32_t lane_half() { return lane_index() / kWmmaRows; }

// For use outside a main loop, through which the compiler then keeps only the thread's index.
FA_DEVICE uint32_t fresh_thread_index() {
  uint32_t index = thread_index();
  refresh(index);
  return index;
}

// In 8 bits, which gfx12 alone has here, a fragment holds the terms of two WMMAs. A sum of integers takes INT8.
template <DType kDType, class Sum>
  requires(is_fp8(kDType))
FA_DEVICE void wmma(Sum& sum, Fragment a, Fragment b) {
  using Gemm =
      std::conditional_t<std::is_same_v<Sum, Accumulator>, ck_tile::WarpGemmAttributeWmmaImpl_f32_16x16x16_f8_f8,
                         ck_tile::WarpGemmAttributeWmmaImpl_i32_16x16x16_i8_i8>;
  using Terms = typename Gemm::AVecType;
  Gemm{}(sum, bit_cast<Terms, Words<2>>(a.lo), bit_cast<Terms, Words<2>>(b.lo));
  Gemm{}(sum, bit_cast<Terms, Words<2>>(a.hi), bit_cast<Terms, Words<2>>(b.hi));
}

template <DType kDType>
  requires(!is_fp8(kDType))
FA_DEVICE void wmma(Accumulator& sum, Fragment a, Fragment b) {
  using Gemm = std::conditional_t<kDType == DType::kFp16, ck_tile::WarpGemmAttributeWmmaImpl_f32_16x16x16_f16_f16,
                                  ck_tile::WarpGemmAttributeWmmaImpl_f32_16x16x16_bf16_bf16>;
  Gemm{}(sum, __builtin_bit_cast(typename Gemm::AVecType, a), __builtin_bit_cast(typename Gemm::BVecType, b));
}

// Rounds an accumulator to the B operand of a GEMM that sums over its rows. On gfx11 the halves trade their rows.
template <DType kDType>
FA_DEVICE Fragment to_operand(const Accumulator& values) {
  Fragment operand;
  unrolled<4>([&](int word) FA_LAMBDA {
    const uint32_t own = pack_operand<kDType>(values[2 * word], values[2 * word + 1]);
    if constexpr (kGfx11) {
      const uint32_t other = from_other_half(own);
      operand[word] = lane_half() ? other : own;
      operand[4 + word] = lane_half() ? own : other;
    } else {
      operand[word] = own;
    }
  });
  return operand;
}

// sums[m] += sum over k of a.fragment(m, k) times b[k]: every GEMM here takes A from LDS, and has B in registers.
// Fragments are read kAhead WMMAs early. Left alone, the compiler would read them all first, and run out of registers.
template <DType kDType, int kAhead, class Sum, int kRowTiles, int kDepthTiles>
FA_DEVICE void gemm(Sum (&sums)[kRowTiles], const auto& a, const Fragment (&b)[kDepthTiles]) {
  constexpr int kCount = kRowTiles * kDepthTiles;
  Fragment fragments[kCount];
  unrolled<kCount + kAhead>([&](auto index) FA_LAMBDA {
    if constexpr (constexpr int kUsed = index() - kAhead; kUsed >= 0) {
      // Needing the next fragment here makes one wait cover both.
      if constexpr (kAhead >= 4 && kUsed % 2 == 0 && kUsed + 1 < kCount) {
        pin_value(fragments[kUsed + 1]);
        pin_order();
      }
      wmma<kDType>(sums[kUsed % kRowTiles], fragments[kUsed], b[kUsed / kRowTiles]);
      pin_order();
    }
    if constexpr (index() < kCount) fragments[index] = a.fragment(index % kRowTiles, index / kRowTiles);
    pin_order();
  });
  // Or the compiler would put the WMMAs off until the sums are needed, and keep all the fragments until then.
  unrolled<kRowTiles>([&](int tile) FA_LAMBDA { pin_value(sums[tile]); });
}

}  // namespace fa::rdna
