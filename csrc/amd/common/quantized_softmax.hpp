// The online softmax with P in E4M3. A lane holds one query, and shares its keys with the other half of the wave.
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

#include "amd/common/softmax.hpp"
#include "core/quant/quantize.h"

namespace fa::amd {

// The results of K Q' under a scheme.
template <Scheme kScheme>
struct DotProducts {
  static constexpr bool kInt8 = kScheme == Scheme::kSage;
  using Element = std::conditional_t<kInt8, int32_t, float>;
  static constexpr Element kLeast = kInt8 ? INT32_MIN : -kInfinity;

  // An integer sum that starts from this float's bits is the float kZero + sum, exactly, since 256 * 127^2 < 2^22.
  // That saves a conversion for each score, and costs an accumulator's registers.
  static constexpr float kZero = kInt8 ? 0x1.8p23f : 0.f;

  // A dot product plus kZero.
  FA_DEVICE static float value(Element element) { return bit_cast<float>(element); }
  FA_DEVICE static Element larger(Element first, Element second) { return __builtin_elementwise_max(first, second); }
};

// A step has kGroups of Matrix's accumulators.
template <class Config, class Matrix, int kGroups>
class QuantizedSoftmax {
  using Qk = DotProducts<Config::kScheme>;
  using Accumulator = typename Matrix::Accumulator;
  static constexpr int kSize = kElements<Accumulator>, kGroupKeys = 2 * kSize;
  static constexpr float kLift = p_exponent(Config::kDType), kZero = Qk::kZero;
  // The rounding of an addend up to this size moves P by less than 2^-9 of itself.
  static constexpr float kAddendLimit = 0x1p15f;
  // A row is spread once its sum is this many times its largest P.
  static constexpr float kSpread = 16.f;
  // In log2 units. A score may pass a reference that is not the maximum by kHeadroom. A step whose top lies more than
  // kRange below that takes the reference down to kFallenHeadroom above it, but not from kDeepest below the maximum.
  static constexpr float kHeadroom = 0.75f, kRange = 12.f, kFallenHeadroom = 4.f, kDeepest = kNegligibleBinades;

 public:
  using Modifier = KeyScoreModifier<Matrix, Config::kFeatures, kGroups * kGroupKeys>;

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
  template <class Sum, int kOutTiles>
  FA_DEVICE void update_maximum(const Step& step, const Sum (&products)[kGroups], typename Qk::Element top_product,
                                const Modifier& modifier, Accumulator (&out)[kOutTiles]) {
    unrolled<kGroups * kSize>([&](int index) FA_LAMBDA {
      scores_[index / kSize][index % kSize] = Qk::value(products[index / kSize][index % kSize]);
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
      unrolled<kGroups>([&](int group) FA_LAMBDA {
        unrolled<kSize>([&](int element)
                            FA_LAMBDA { scores_[group][element] = scaled(scores_[group][element], scale); });
        modifier.template apply</*kToLog2=*/true>(scores_[group], step.first_key + group * kGroupKeys);
        top = __builtin_fmaxf(top, largest(scores_[group]));
      });
      scale_ = 1.f;
      zero_scale = 0.f;
    }
    if (any_lane(out_of_range(top))) rescale_rows(top, out);
    addend_ = addend_for(reference_, zero_scale);
    // A huge reference is subtracted here, from scores that the first branch has scaled. A row without keys has one.
    if (any_lane(huge(addend_))) {
      unrolled<kGroups>([&](int group) FA_LAMBDA { scores_[group] -= offset_for(reference_); });
      addend_ = kLift;
    }
  }

  // P is exp2 of this.
  FA_DEVICE float exponent(int index) const {
    return __builtin_fmaf(scores_[index / kSize][index % kSize], scale_, addend_);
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

  template <int kOutTiles>
  FA_DEVICE void rescale_rows(float top, Accumulator (&out)[kOutTiles]) {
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
    unrolled<kOutTiles>([&](int tile) FA_LAMBDA { out[tile] *= rescale; });
  }

  Accumulator scores_[kGroups];
  float scale_, addend_;  // of this step
  // In log2 units: the row's largest score at the last rescale, the score whose P is 2^kLift, and the largest that
  // needs no rescale.
  float maximum_ = -kInfinity, reference_ = -kInfinity, trigger_ = -kInfinity;
};

}  // namespace fa::amd
