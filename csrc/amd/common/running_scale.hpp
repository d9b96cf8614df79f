// The scale with which the FP8 backward rounds P or dS, on cards whose matrix instructions apply none.
//
// P and dS lie far below E4M3's range on long rows or under a small dout, and their size is not known
// beforehand. So each row keeps a power of two, as the online softmax keeps a maximum, and its sums are in that unit.
// They are rescaled when some row of the wave would overflow E4M3, or would round a step's values to almost nothing.
#pragma once

#include "amd/common/fp8.hpp"
#include "core/quant/quantize.h"

namespace fa::amd {

// Of a power of two or a NaN, in the low byte, as a scaled MFMA takes it.
FA_DEVICE uint32_t exponent_bits(float scale) { return bit_cast<uint32_t>(scale) >> 23; }

class RunningScale {
  // A rescale brings the amax to 2 to this power, from where it may grow at least 7 times. With a quarter of that
  // headroom, one of 32 rows of normal scores would ask for a rescale in every third step.
  static constexpr int kAmaxExponent = 4, kExponentLimit = 126;
  static constexpr float kLowAmax = 0.125f, kLeastNegligible = kNegligibleShare * (1 << kAmaxExponent);

 public:
  // For a step's values, of which `amax` is the largest in this lane. The GEMM's other operand has `operand_scale`.
  template <class Accumulator, int kTiles>
  FA_DEVICE void choose(float amax, float operand_scale, Accumulator (&sums)[kTiles]) {
    const int operand_exponent = exponent_of(operand_scale);
    const float scaled = amax * multiplier(operand_exponent);
    // Both tests fail for a NaN, which the rounding passes on.
    if (__builtin_expect(any_lane((scaled > fp8_largest(kNativeFp8)) | too_low(scaled)), false)) {
      const float rescale = follow(__builtin_fmaxf(amax, from_other_half(amax)), operand_exponent);
      unrolled<kTiles>([&](int tile) FA_LAMBDA { sums[tile] *= rescale; });
    }
    multiplier_ = multiplier(operand_exponent);
  }

  FA_DEVICE uint32_t round(const float* four) const {
    return pack_e4m3(four[0] * multiplier_, four[1] * multiplier_, four[2] * multiplier_, four[3] * multiplier_);
  }
  FA_DEVICE float unit() const { return power_of_two(-exponent_); }

 private:
  FA_DEVICE static int exponent_of(float positive) { return static_cast<int>(exponent_bits(positive)) - 127; }
  FA_DEVICE static int bounded(int exponent) { return clamp_to(exponent, -kExponentLimit, +kExponentLimit); }

  // A normal power of two, so that a zero stays a zero.
  FA_DEVICE float multiplier(int operand_exponent) const { return power_of_two(bounded(exponent_ + operand_exponent)); }
  FA_DEVICE bool too_low(float scaled_amax) const { return (scaled_amax < kLowAmax) & (scaled_amax > negligible_); }

  // Restores the headroom above a row's amax, or lifts one that is too low. Returns the factor for the sums so far.
  FA_DEVICE float follow(float amax, int operand_exponent) {
    const int before = exponent_, wanted = bounded(kAmaxExponent - exponent_of(amax) - operand_exponent);
    if (amax > 0.f) exponent_ = too_low(amax * multiplier(operand_exponent)) ? wanted : min_of(before, wanted);
    const float rescale = power_of_two(max_of(exponent_ - before, -127));
    negligible_ = __builtin_fmaxf(negligible_ * rescale, kLeastNegligible);
    return rescale;
  }

  int exponent_ = kExponentLimit;
  float negligible_ = kLeastNegligible;  // kNegligibleShare of the row's largest value so far, in the sums' unit
  float multiplier_;
};

}  // namespace fa::amd
