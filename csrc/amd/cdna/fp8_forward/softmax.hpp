// The online softmax with P in E4M3. A lane holds one query, and 16 of each group's 32 keys.
//
// The scales of Q and K join the softmax scale, so a usual score costs half a maximum, a multiply-add, an exponential,
// an addition and half a conversion.
//
// P is exp2(score - reference + kLift). E4M3 spans only 18 binades, but moving the reference means rescaling O, which
// costs half a step. So each row places its reference in one of three ways:
//   - at its maximum, if one key dominates. That key's P is then a power of two, which E4M3 holds exactly;
//   - just above its maximum, if its sum is spread over many keys. Slightly higher scores then pass without a rescale;
//   - a little above the latest scores, if those lie far below its maximum. They would otherwise round to 0.
#pragma once

#include "amd/cdna/fp8_forward/gemm.hpp"
#include "amd/cdna/softmax.hpp"
#include "core/quant/quantize.h"

namespace fa::cdna {

template <class Config>
class QuantizedSoftmax {
  using Traits = QuantizedForwardTraits<Config>;
  using Qk = QkGemm<Config>;
  using Sum = typename Qk::Sum;
  static constexpr float kLift = p_exponent(Config::kDType), kZero = Qk::kZero;
  // The rounding of an addend up to this size moves P by less than 2^-9 of itself.
  static constexpr float kAddendLimit = 0x1p15f;
  // A row is spread once its sum is this many times its largest P.
  static constexpr float kSpread = 16.f;
  // In log2 units. A score may pass a reference that is not the maximum by kHeadroom. A step whose top lies more than
  // kRange below that takes the reference down to kFallenHeadroom above it, but not from kDeepest below the maximum.
  static constexpr float kHeadroom = 0.75f, kRange = 12.f, kFallenHeadroom = 4.f, kDeepest = kNegligibleBinades;

 public:
  using Modifier = ScoreModifier<Config::kFeatures, Traits::kKeysInStep>;

  float sum = 0.f;  // of this lane's P, before it is rounded

  // What update_maximum() needs to know of a step, apart from its products.
  struct Step {
    int first_key;
    float scale, addend;
    float middle;  // of the range in which a step's top score needs no more work; NaN if all do
  };

  // `scale` brings products to the units that `modifier` expects.
  FA_DEVICE Step prepare(int first_key, float scale, const Modifier& modifier) const {
    const float addend = addend_for(reference_, scale);
    const bool unusual = modifier.needed(first_key) | huge(addend);
    return {first_key, scale, addend, unusual ? __builtin_nanf("") : trigger_ - kRange / 2};
  }

  // Takes a step's products, of which `top_product` is the largest in this lane. `out` must be up to date.
  FA_DEVICE void update_maximum(const Step& step, const Sum (&products)[Traits::kGroups],
                                typename Qk::Element top_product, const Modifier& modifier,
                                Accumulator (&out)[Traits::kOutTiles]) {
    unrolled<Traits::kGroups * kAccumulatorSize>([&](int index) FA_LAMBDA {
      scores_[index / kAccumulatorSize][index % kAccumulatorSize] =
          Qk::value(products[index / kAccumulatorSize][index % kAccumulatorSize]);
    });
    const float scale = scale_ = step.scale;
    addend_ = step.addend;
    // One comparison tests both ends. The margin lets a score pass that only equals the trigger.
    const float distance = __builtin_fmaf(Qk::value(top_product) - kZero, scale, -step.middle);
    if (__builtin_expect(!any_lane(!(magnitude(distance) <= kRange / 2 + 0x1p-6f)), true)) return;

    float top = scaled(Qk::value(top_product), scale);
    // Each branch has one condition, since the compiler would copy the scores on the way through a second.
    float zero_scale = scale;  // of the kZero that the scores hold
    if (modifier.needed(step.first_key) |
        any_lane(huge(addend_for(__builtin_fmaxf(maximum_, top), scale), kAddendLimit / 2))) {
      top = -kInfinity;
      unrolled<Traits::kGroups>([&](int group) FA_LAMBDA {
        unrolled<kAccumulatorSize>([&](int element)
                                       FA_LAMBDA { scores_[group][element] = scaled(scores_[group][element], scale); });
        modifier.template apply</*kToLog2=*/true>(scores_[group], step.first_key + group * kMfmaRows);
        top = __builtin_fmaxf(top, largest(scores_[group]));
      });
      scale_ = 1.f;
      zero_scale = 0.f;
    }
    if (any_lane(out_of_range(top))) rescale_rows(top, out);
    addend_ = addend_for(reference_, zero_scale);
    // A huge reference is subtracted here, from scores that the first branch has scaled. A row without keys has one.
    if (any_lane(huge(addend_))) {
      unrolled<Traits::kGroups>([&](int group) FA_LAMBDA { scores_[group] -= offset_for(reference_); });
      addend_ = kLift;
    }
  }

  // P is exp2 of this.
  FA_DEVICE float exponent(int index) const {
    return __builtin_fmaf(scores_[index / kAccumulatorSize][index % kAccumulatorSize], scale_, addend_);
  }

  // The row's state as core/softmax.h takes it.
  FA_DEVICE float row_offset() const { return reference_ - kLift; }
  FA_DEVICE float row_sum() const { return sum + from_other_half(sum); }

 private:
  // A multiply-add, so that the compiler cannot fuse a later subtraction into it: the maximum must cancel exactly.
  FA_DEVICE static float scaled(float score, float scale) { return __builtin_fmaf(score - kZero, scale, 0.f); }
  FA_DEVICE static float addend_for(float reference, float scale) {
    return kZero != 0.f ? __builtin_fmaf(-kZero, scale, kLift - reference) : kLift - reference;
  }
  FA_DEVICE static bool huge(float value, float limit = kAddendLimit) { return magnitude(value) > limit; }

  FA_DEVICE bool out_of_range(float top) const {
    return (top > trigger_) | ((top < trigger_ - kRange) & (top > maximum_ - kDeepest) & !huge(maximum_));
  }

  FA_DEVICE void rescale_rows(float top, Accumulator (&out)[Traits::kOutTiles]) {
    const float before = reference_, total = row_sum();
    top = __builtin_fmaxf(top, from_other_half(top));
    // A row that has left its maximum stays where it is, unless it is one of those that ask for this.
    const float ceiling = out_of_range(top) ? top + kFallenHeadroom : before < maximum_ ? before : kInfinity;
    maximum_ = __builtin_fmaxf(maximum_, top);
    const bool spread = (total > kSpread * fast_exp2(maximum_ - before + kLift)) & !huge(maximum_);
    reference_ = __builtin_fminf(maximum_ + (spread ? 1.f : 0.f), ceiling);
    trigger_ = reference_ + (reference_ == maximum_ ? 0.f : kHeadroom);
    const float rescale = fast_exp2(before - offset_for(reference_));
    sum *= rescale;
    unrolled<Traits::kOutTiles>([&](int tile) FA_LAMBDA { out[tile] *= rescale; });
  }

  Accumulator scores_[Traits::kGroups];
  float scale_, addend_;  // of this step
  // In log2 units: the row's largest score at the last rescale, the score whose P is 2^kLift, and the largest that
  // needs no rescale.
  float maximum_ = -kInfinity, reference_ = -kInfinity, trigger_ = -kInfinity;
};

// Turns a step's scores into the operand of P V, in fillers like those of Probabilities.
template <int kGroups, int kLateSums>
struct QuantizedProbabilities {
  static constexpr int kCount = kGroups * kAccumulatorSize, kFillers = kCount + 2;

  float values[kCount];
  Fragment operands[kGroups];

  template <int kFiller>
  FA_DEVICE void exponentiate(Constant<kFiller>, auto& softmax) {
    if constexpr (kFiller < kCount) values[kFiller] = softmax.exponent(kFiller);
    if constexpr (kFiller >= 1 && kFiller <= kCount) values[kFiller - 1] = fast_exp2(values[kFiller - 1]);
    if constexpr (constexpr int kIndex = kFiller - 2; kIndex >= 0) {
      if constexpr (kIndex < kCount - kLateSums) softmax.sum += values[kIndex];
      if constexpr (kIndex % 4 == 3) {
        const uint32_t packed = pack_e4m3(values[kIndex - 3], values[kIndex - 2], values[kIndex - 1], values[kIndex]);
        operands[kIndex / kAccumulatorSize][kIndex % kAccumulatorSize / 4] = packed;
        pin_value(packed);
        pin_value(softmax.sum);
      }
    }
  }

  FA_DEVICE void add_to_sum(int index, auto& softmax) const {
    softmax.sum += values[kCount - kLateSums + index];
    pin_value(softmax.sum);
  }

  // `first_key` is the step's.
  FA_DEVICE void drop(int group, const DropoutStream& stream, int query, int first_key) {
    DropoutDraws draws;
    draws.draw(stream, query, first_key + group * kMfmaRows);
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
      operands[group][element / 4] &= draws.keeps(stream, element) ? ~0u : ~(0xffu << element % 4 * 8);
    });
    pin_value(operands[group]);
    pin_order();
  }
};

}  // namespace fa::cdna
