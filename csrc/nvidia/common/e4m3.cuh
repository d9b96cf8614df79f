// The registers of an 8-bit GEMM, which mma and wgmma lay out alike. An instruction sums 32 terms.
//
// Of A in registers, lane l holds the four terms from 4 * (l % 4) on of each run of 16, in the words
//   (row l / 4, run 0), (row l / 4 + 8, run 0), (row l / 4, run 1), (row l / 4 + 8, run 1)
// An accumulator holds its columns in pairs instead; permuted_row() puts B's terms in the matching order.
#pragma once

#include "core/problem.h"
#include "nvidia/common/ptx.cuh"

namespace fa::nvidia {

// For working out how many heads fit in L2: the operands stream a byte for each channel, whatever the inputs' dtype.
inline Problem in_bytes(Problem problem) {
  problem.dtype = problem.kv_dtype = DType::kE4m3;
  return problem;
}

// The sums of an INT8 GEMM, or the bits of an E4M3 GEMM's floats where that borrows the same registers.
struct IntegerAccumulator {
  int32_t value[4];
};

// Keeps the compiler from moving the computation of a value past this point.
FA_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

template <int kBlocks>
FA_DEVICE void pin(IntegerAccumulator (&d)[kBlocks]) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    int32_t (&value)[4] = d[block].value;
    asm volatile("" : "+r"(value[0]), "+r"(value[1]), "+r"(value[2]), "+r"(value[3])::"memory");
  }
}

// Rounds to nearest, and saturates.
FA_DEVICE uint32_t pack_e4m3(float first, float second, float third, float fourth) {
  uint32_t word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return word;
}

// Rounds value(block, index), for all of a tile, into the A operands of the next GEMM.
template <int kSteps, class Value>
FA_DEVICE void pack_e4m3_tile(Fragment (&operands)[kSteps], Value value) {
#pragma unroll
  for (int word = 0; word < 4 * kSteps; ++word) {
    const int block = word / 2 * 2, index = word % 2 * 2;
    const float four[] = {value(block, index), value(block, index + 1), value(block + 1, index),
                          value(block + 1, index + 1)};
    operands[word / 4].word[word % 4] = pack_e4m3(four[0], four[1], four[2], four[3]);
  }
}

template <int kSteps>
FA_DEVICE void clear_e4m3(Fragment (&operands)[kSteps], int block, int index) {
  operands[block / 4].word[(block & 2) + index / 2] &= ~(0xffu << 8 * (block % 2 * 2 + index % 2));
}

}  // namespace fa::nvidia
