// Warpgroup GEMMs of 8-bit operands. An instruction sums 32 terms: the same 32 bytes of a row as in 16 bits, so
// tiles and descriptors carry over. Both operands must be K-major.
#pragma once

#include "nvidia/common/e4m3.cuh"
#include "nvidia/sm90/wgmma.cuh"

namespace fa::sm90 {

constexpr int kWgmma8Depth = 32;

// clang-format off
#define FA_INTEGER_BLOCK(i) "+r"(d[i].value[0]), "+r"(d[i].value[1]), "+r"(d[i].value[2]), "+r"(d[i].value[3])
#define FA_BYTE_WGMMA(n, types, block, accumulate, operands, ...)                                        \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #accumulate ", 0;"                                 \
               "wgmma.mma_async.sync.aligned.m64n" #n "k32." types " {" FA_NAMES_##n "}, " operands "; }" \
               : FA_VALUES_##n(block) : __VA_ARGS__)

// i0 to i5 number the operands that follow D's. `scales` ends the operands of a floating-point wgmma.
#define FA_DEFINE_BYTE_WGMMA(n, Block, block, shared_types, scales, i0, i1, i2, i3, i4, i5)              \
  FA_DEVICE void wgmma8(Block (&d)[n / 8], uint64_t a, uint64_t b, int accumulate) {             \
    FA_BYTE_WGMMA(n, shared_types, block, i0, "%" #i1 ", %" #i2 ", add" scales,                          \
                  "r"(accumulate), "l"(a), "l"(b));                                                      \
  }                                                                                                      \
  FA_DEVICE void wgmma8(Block (&d)[n / 8], const Fragment& a, uint64_t b, int accumulate) {      \
    FA_BYTE_WGMMA(n, "f32.e4m3.e4m3", block, i0,                                                         \
                  "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", add, 1, 1",                       \
                  "r"(accumulate), "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b)); \
  }

FA_DEFINE_BYTE_WGMMA(64, Accumulator, FA_BLOCK, "f32.e4m3.e4m3", ", 1, 1", 32, 33, 34, 35, 36, 37)
FA_DEFINE_BYTE_WGMMA(128, Accumulator, FA_BLOCK, "f32.e4m3.e4m3", ", 1, 1", 64, 65, 66, 67, 68, 69)
FA_DEFINE_BYTE_WGMMA(128, IntegerAccumulator, FA_INTEGER_BLOCK, "s32.s8.s8", "", 64, 65, 66, 67, 68, 69)
// clang-format on

using nvidia::pin;

// The assembler tends to give each new D registers of its own. To keep a D that is `reused` in place, the GEMM is
// made to look as if it might add to it, by a flag that is false only at run time. D must be the very same variable.
template <class D>
FA_DEVICE bool begin_from_zero(D& d, bool reused) {
  if (reused) pin(d);
  begin_gemms();
  return reused && gridDim.y > 1;
}

// Starts D = A B^T over kDepth channels of two row-major tiles: in INT8 if D holds integers, otherwise in E4M3.
template <int kDepth, class D, class A, class B>
FA_DEVICE void start_gemm8_ss(D& d, bool reused, const A& a, const B& b) {
  const bool never = begin_from_zero(d, reused);
#pragma unroll
  for (int step = 0; step < kDepth / kWgmma8Depth; ++step) wgmma8(d, a.at(step), b.at(step), step > 0 || never);
  commit_gemm();
}

// Starts D = A B in E4M3, with B in a transposed tile.
template <class D, int kSteps, class B>
FA_DEVICE void start_gemm8_rs(D& d, bool reused, Fragment (&a)[kSteps], const B& b) {
  const bool never = begin_from_zero(d, reused);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) wgmma8(d, a[step], b.at(step), step > 0 || never);
  commit_gemm();
}

// E4M3 is summed with only 13 bits, so no accumulator outlives a tile: a GEMM is made in parts, which
// ordinary FMAs add to the fp32 sums. With two partials, one is added while the next runs.
// Calls start(part, partial) and add(part, partial).
template <int kParts, int kAtOnce, class D, class Start, class Add>
FA_DEVICE void gemm_in_parts(D (&partials)[kAtOnce], Start start, Add add) {
  static_assert(kAtOnce <= 2);
#pragma unroll
  for (int part = 0; part < min_of(kAtOnce, kParts); ++part) start(part, partials[part]);
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    auto& partial = partials[part % kAtOnce];
    if (part + 1 < kParts) {
      wait_for_gemms<kAtOnce - 1>(partial);
    } else {
      wait_for_gemms<0>(partial);
    }
    add(part, partial);
    if (part + kAtOnce < kParts) start(part + kAtOnce, partial);
  }
}

}  // namespace fa::sm90
