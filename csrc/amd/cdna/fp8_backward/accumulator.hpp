// One gradient of a wave's 32 own rows in the FP8 backward, and the rounding of P or dS that feeds it.
#pragma once

#include "amd/cdna/fp8_backward/config.hpp"
#include "amd/cdna/result_rows.hpp"
#include "core/quant/quantize.h"

namespace fa::cdna {

// Of a power of two or a NaN, in the low byte, as a scaled MFMA takes it.
FA_DEVICE uint32_t exponent_bits(float scale) { return bit_cast<uint32_t>(scale) >> 23; }

// The same for a scale that all lanes share, which the compiler would copy to a vector register before each MFMA.
FA_DEVICE uint32_t shared_exponent(float scale) {
  uint32_t exponent = exponent_bits(scale);
  refresh(exponent);
  return exponent;
}

// A step's P or dS, from their making in one step to their rounding in the next.
struct Unrounded {
  float values[2 * kAccumulatorSize] = {};
  float amax = 0.f, operand_scale = 1.f;

  FA_DEVICE void begin_step(float scale) {
    amax = 0.f;
    operand_scale = scale;
  }
  FA_DEVICE void set_pair(int index, float first, float second) {
    values[index] = first;
    values[index + 1] = second;
    amax = __builtin_fmaxf(__builtin_fmaxf(amax, magnitude(first)), magnitude(second));
    pin_value(amax);
  }
};

// For gfx942. P and dS lie far below E4M3's range on long rows or under a small dout, and their size is not known
// beforehand. So each row keeps a power of two, as the online softmax keeps a maximum, and its sums are in that unit.
// They are rescaled when some row of the wave would overflow E4M3, or would round a step's values to almost nothing.
class RunningScaling {
  // A rescale brings the amax to 2 to this power, from where it may grow 7 to 15 times. With a quarter of that
  // headroom, one of 32 rows of normal scores would ask for a rescale in every third step.
  static constexpr int kAmaxExponent = 4, kExponentLimit = 126;
  static constexpr float kLowAmax = 0.125f, kLeastNegligible = kNegligibleShare * (1 << kAmaxExponent);

 public:
  template <int kTiles>
  FA_DEVICE void choose_scale(const Unrounded& p_or_ds, Accumulator (&sums)[kTiles]) {
    const int operand_exponent = exponent_of(p_or_ds.operand_scale);
    const float scaled = p_or_ds.amax * multiplier(operand_exponent);
    // Both tests fail for a NaN, which the rounding passes on.
    if (__builtin_expect(any_lane((scaled > fp8_largest(DType::kE4m3Fnuz)) | too_low(scaled)), false)) {
      const float rescale = follow(__builtin_fmaxf(p_or_ds.amax, from_other_half(p_or_ds.amax)), operand_exponent);
      unrolled<kTiles>([&](int tile) FA_LAMBDA { sums[tile] *= rescale; });
    }
    multiplier_ = multiplier(operand_exponent);
  }

  FA_DEVICE uint32_t round(const float* four) const {
    return pack_e4m3(four[0] * multiplier_, four[1] * multiplier_, four[2] * multiplier_, four[3] * multiplier_);
  }
  FA_DEVICE static void multiply(Accumulator& sum, ByteFragment transposed, ByteFragment p_or_ds, int part) {
    mfma8_part<Factor::kE4m3>(sum, transposed, p_or_ds, part);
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

// For gfx950, whose MFMA applies a power of two to each row. Every step gets its own, and no sum is ever rescaled.
class StepScaling {
  // The amax lands in [2^7, 2^8), the highest binade that E4M3 holds whole.
  static constexpr uint32_t kAmaxExponent = 7;

 public:
  FA_DEVICE void choose_scale(const Unrounded& p_or_ds, auto&) {
    exponent_ = max_of(exponent_bits(larger_of_halves(p_or_ds.amax)), kAmaxExponent + 1) - kAmaxExponent;
    operand_exponent_ = shared_exponent(p_or_ds.operand_scale);
  }

  FA_DEVICE uint32_t round(const float* four) const {
    return pack_e4m3_divided(four[0], four[1], four[2], four[3], bit_cast<float>(exponent_ << 23));
  }
  FA_DEVICE void multiply(Accumulator& sum, ByteFragment transposed, ByteFragment p_or_ds, int) const {
    mfma8_scaled(sum, transposed, operand_exponent_, p_or_ds, exponent_);
  }
  FA_DEVICE static float unit() { return 1.f; }

 private:
  // Magnitudes are in the order of their bits.
  FA_DEVICE static float larger_of_halves(float magnitude) {
#if defined(__gfx950__)
    const uint32_t bits = bit_cast<uint32_t>(magnitude);
    const auto halves = __builtin_amdgcn_permlane32_swap(bits, bits, false, false);
    return bit_cast<float>(max_of<uint32_t>(halves[0], halves[1]));
#else
    return magnitude;
#endif
  }

  uint32_t exponent_, operand_exponent_;
};

template <class Traits>
class GradientAccumulator {
 public:
  static constexpr int kWords = 2 * kAccumulatorSize / 4;

  // Chooses the scale of a step's P or dS. All earlier steps must have been multiplied.
  FA_DEVICE void choose_scale(const Unrounded& p_or_ds) { scaling_.choose_scale(p_or_ds, tiles_); }

  FA_DEVICE void round(const Unrounded& p_or_ds, int word) {
    operand_[word] = scaling_.round(p_or_ds.values + 4 * word);
  }
  // Keeps the rounding from sinking past a branch, to where its results are used.
  FA_DEVICE void end_rounding() const { pin_value(operand_); }

  FA_DEVICE void multiply(int tile, ByteFragment transposed, int part) {
    scaling_.multiply(tiles_[tile], transposed, operand_, part);
  }

  // A row that meets no streamed row is `idle`, and is zero even if its neighbours saw a NaN.
  FA_DEVICE void store(const ResultRows& rows, int first_channel, float factor, bool idle) const {
    unrolled<Traits::kSumTiles>([&](int tile) FA_LAMBDA {
      const Accumulator gradient[] = {idle ? Accumulator{} : tiles_[tile] * (scaling_.unit() * factor)};
      rows.store(gradient, first_channel + tile * kMfmaRows);
    });
  }

 private:
  Accumulator tiles_[Traits::kSumTiles] = {};
  std::conditional_t<kCdna4, StepScaling, RunningScaling> scaling_;
  ByteFragment operand_;
};

}  // namespace fa::cdna
