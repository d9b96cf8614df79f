// Rounds each row of a step's P or dS to E4M3 against that row's own largest value in the step, however small.
#pragma once

#include "core/quant/operands.h"
#include "nvidia/sm90/wgmma8.cuh"

namespace fa::sm90 {

using StepTile = Accumulator[kScaleRows / 8];
using Bf16Fragments = Fragment[kScaleRows / 16];

constexpr int kLeastAmaxExponent = -118;  // keeps a row's unit and its inverse normal

// The largest exponent of P that a lane has in each of its two rows, or any that is not negative.
struct TopExponents {
  uint32_t bits[2];

  // Of negative floats the largest has the least bits, and integers compare three at a time.
  FA_DEVICE static TopExponents of(const StepTile& exponents) {
    const uint32_t least = __float_as_uint(static_cast<float>(kLeastAmaxExponent));
    TopExponents tops{{least, least}};
#pragma unroll
    for (int i = 0; i < 2 * kScaleRows / 8; ++i) {
      const float* two = exponents[i / 2].value + i % 2 * 2;
      tops.bits[i % 2] = __vimin3_u32(tops.bits[i % 2], __float_as_uint(two[0]), __float_as_uint(two[1]));
    }
    return tops;
  }

  FA_DEVICE bool negative() const { return static_cast<int32_t>(bits[0] & bits[1]) < 0; }
};

// The largest magnitudes in a lane's two rows, as a pair of bf16. Only their exponents count.
struct RowAmax {
  uint32_t pair;

  FA_DEVICE static RowAmax of(const TopExponents& tops) {
    const auto p = [&](int half) { return __float_as_uint(fast_exp2(__uint_as_float(tops.bits[half]))); };
    return over_quad(__byte_perm(p(0), p(1), 0x7632));
  }

  FA_DEVICE static RowAmax of(const Bf16Fragments& values) {
    constexpr uint32_t kLeastPair = ((127 + kLeastAmaxExponent) << 7) * 0x10001;
    uint32_t tops[2] = {values[0].word[0], values[0].word[1]};
#pragma unroll
    for (int i = 2; i < 4 * kScaleRows / 16; ++i) tops[i % 2] = larger(tops[i % 2], values[i / 4].word[i % 4]);
    const uint32_t own = larger(__byte_perm(tops[0], tops[1], 0x5410), __byte_perm(tops[0], tops[1], 0x7632));
    return over_quad(larger(own, kLeastPair));
  }

  // The power of two at or below a row's amax.
  FA_DEVICE uint32_t power_bits(int half) const { return (half ? pair : pair << 16) & 0x7f800000; }

 private:
  // In magnitude; the signs mean nothing.
  FA_DEVICE static uint32_t larger(uint32_t a, uint32_t b) {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  FA_DEVICE static RowAmax over_quad(uint32_t own) {
    const uint32_t of_two = larger(own, __shfl_xor_sync(kAllLanes, own, 1));
    return {larger(of_two, __shfl_xor_sync(kAllLanes, of_two, 2))};
  }
};

// P or dS, as an operand.
struct RoundedRows {
  Fragment operands[kScaleRows / kWgmma8Depth];
  float unit[2];  // what a GEMM's result for a half's row stands for

  // Brings each row's amax to between 128 and 256.
  FA_DEVICE void round(const StepTile& tile, const RowAmax& amax, float operand_scale) {
    constexpr uint32_t kShift = 7 << 23, kTwiceTheBias = 254 << 23;
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row_unit = amax.power_bits(half) - kShift;
      factor[half] = __uint_as_float(kTwiceTheBias - row_unit);
      unit[half] = __uint_as_float(row_unit) * operand_scale;
    }
    pack_e4m3_tile(operands, [&](int block, int index) { return tile[block].value[index] * factor[index / 2]; });
    pin(operands);
  }
};

}  // namespace fa::sm90
