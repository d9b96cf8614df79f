// One gradient of a wave's 32 own rows in the FP8 backward, and the rounding of P or dS that feeds it.
#pragma once

#include "amd/cdna/fp8_backward/config.hpp"
#include "amd/cdna/result_rows.hpp"
#include "amd/common/running_scale.hpp"

namespace fa::cdna {

// exponent_bits() of a scale that all lanes share, which the compiler would copy to a vector register before each MFMA.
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

// For gfx942.
struct RunningScaling : RunningScale {
  FA_DEVICE void choose_scale(const Unrounded& p_or_ds, auto& sums) {
    choose(p_or_ds.amax, p_or_ds.operand_scale, sums);
  }
  FA_DEVICE static void multiply(Accumulator& sum, ByteFragment transposed, ByteFragment p_or_ds, int part) {
    mfma8_part<Factor::kE4m3>(sum, transposed, p_or_ds, part);
  }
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
