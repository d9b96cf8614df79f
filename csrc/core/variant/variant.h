// The variant of attention that a call asks for: the stages of core/variant/stages.h that it uses, in order.
//
//   s = q.k  ->  soft cap  ->  scale and ALiBi  ->  bias  ->  P = exp2(s * exponent_scale() - offset)
//
// The exponential's argument needs a multiply-add anyway, so the last scale is left to it where that is possible. Plain
// attention then has no stage at all. A kernel knows only its accumulators' layout, which it gives as for_each_score.
#pragma once

#include "core/problem.h"
#include "core/score_function/stage.h"
#include "core/variant/bias.h"
#include "core/variant/stages.h"

namespace fa {

FA_INLINE constexpr bool keys_may_be_centered(Features features) {
  return (!has_any(features, kSoftCap) || SoftCap<ScalarMath>::kKeysMayBeCentered) &&
         (!has_any(features, kAlibi) || ScaleAndBias<ScalarMath, true>::kKeysMayBeCentered);
}

// For one (sequence, query head), in a kernel that is compiled for kFeatures. It may lie in shared memory.
template <Features kFeatures, class Math = ScalarMath>
struct Variant : BiasIf<has_any(kFeatures, kBias)>, FunctionIf<has_any(kFeatures, kScoreFunction)> {
  using Value = typename Math::Value;
  static constexpr bool kHasStages = has_any(kFeatures, kVariantFeatures);
  static constexpr bool kReadsBooleans = !has_any(kFeatures, kTileMask);

  Features used;      // the same for all the heads of a KV head, so a branch on it is uniform
  float to_argument;  // of the soft cap
  float scale_log2;   // from the product, or from the soft cap's tanh, to log2 units
  Value slope_log2;

  Variant() = default;
  FA_INLINE Variant(const Problem& problem, int sequence, int head) : used(0), to_argument(0.f), slope_log2{} {
    float scale = problem.scale;
    if (problem.q_descale.data || problem.k_descale.data) {
      const int head_k = head / problem.group_size();
      scale *= problem.q_descale.get(sequence, head_k, 1.f) * problem.k_descale.get(sequence, head_k, 1.f);
      // A tensor of zeros may come with a descale of zero, which must not turn a masked score into NaN.
      if (scale == 0.f) scale = 0x1p-126f;
      // The host cannot see a negative descale. A kernel that cannot serve it gives NaN, never a wrong number.
      if (!has_any(kFeatures, kAnyScale) && scale < 0.f) scale = __builtin_nanf("");
    }
    scale_log2 = scale * kLog2e;
    if (has_any(kFeatures, kSoftCap) && problem.softcap > 0.f) {
      used = kSoftCap;
      to_argument = scale * fast_reciprocal(problem.softcap);
      scale_log2 = problem.softcap * kLog2e;
    }
    if (has_any(kFeatures, kAnyScale) && !(scale_log2 > 0.f)) used |= kAnyScale;
    if (has_any(kFeatures, kAlibi) && problem.alibi_slopes.data) {
      used |= kAlibi;
      slope_log2 += slope_of(problem, sequence, head);
    }
    if constexpr (has_any(kFeatures, kBias)) {
      this->bias = BiasRows(problem, sequence, head);
      if (kReadsBooleans ? problem.mask.data != nullptr : problem.mask.additive()) used |= kBias;
    }
    if constexpr (has_any(kFeatures, kScoreFunction)) this->find_function(problem, sequence, head);
  }

  FA_INLINE static float slope_of(const Problem& problem, int sequence, int head) {
    return problem.alibi_slopes.get(sequence, head, 0.f) * kLog2e;
  }

  FA_INLINE bool uses(Features wanted) const {
    // A score function leaves log2 units, as the stage for any scale does.
    if (has_any(kFeatures, kScoreFunction)) return has_any(kAnyScale, wanted);
    return has_any(kFeatures, wanted) && has_any(used, wanted);
  }
  // Whether there is nothing to apply.
  FA_INLINE bool plain() const { return !uses(kVariantFeatures); }
  // The positive factor that takes what apply() leaves to log2 units.
  FA_INLINE float exponent_scale() const { return uses(kAlibi | kAnyScale | kBias) ? 1.f : scale_log2; }

  // For products that come in a positive unit of their own, as those of quantized operands do.
  FA_INLINE void scale_products(float unit) {
    to_argument *= unit;
    scale_log2 *= uses(kSoftCap) ? 1.f : unit;
  }

  // Calls run(stage) for each stage in use, where stage(variant) gives the functor. A warp whose rows belong to several
  // heads thus branches once, on any of its variants, and takes each row's functor from that row's own.
  //
  // A kernel that fetches the bias itself passes kWithBias = false here and below. If uses(kBias), the scores are then
  // in log2 units, and it adds bias_log2() of each value.
  template <bool kWithBias = true, class Run>
  FA_INLINE void for_each_stage(Run run) const {
    if constexpr (has_any(kFeatures, kScoreFunction)) return run(FunctionOf{});
    if (uses(kSoftCap)) run(SoftCapOf{});
    if (uses(kAlibi | kAnyScale | kBias)) run(ScaleAndBiasOf{});
    if constexpr (kWithBias) for_bias_stage(run);
  }

  template <class Run>
  FA_INLINE void for_bias_stage(Run run) const {
    if constexpr (has_any(kFeatures, kBias)) {
      if (!uses(kBias)) return;
      if (this->bias.type == MaskType::kFp32) return run(BiasOf<float>{});
      if constexpr (kReadsBooleans) {
        if (this->bias.type == MaskType::kBool) return run(BiasOf<uint8_t>{});
      }
      run(BiasOf<uint16_t>{});
    }
  }

  // Takes a tile through the stages, with one branch for each. for_each_score(visit) must call visit(s, at) with a
  // reference to each of the tile's scores.
  template <bool kWithBias = true, class ForEachScore>
  FA_INLINE void apply(ForEachScore for_each_score) const {
    for_each_stage<kWithBias>([&](auto stage_of) FA_INLINE_LAMBDA {
      const auto stage = stage_of(*this);
      for_each_score([&](Value& s, const At<Math>& at) FA_INLINE_LAMBDA { s = score_or_hide(stage, s, at); });
    });
  }

  // The same in the backward pass, where for_each_score calls visit(s, ds, at). The stages' derivatives are factors
  // on ds, so their order does not matter, and ds may still lack its factor of P.
  template <bool kWithBias = true, class ForEachScore>
  FA_INLINE void apply_with_gradient(ForEachScore for_each_score) const {
    for_each_stage<kWithBias>([&](auto stage_of) FA_INLINE_LAMBDA {
      const auto stage = stage_of(*this);
      for_each_score([&](Value& s, Value& ds, const At<Math>& at) FA_INLINE_LAMBDA {
        ds = stage.gradient(ds, s, at);
        s = score_or_hide(stage, s, at);
      });
    });
  }

  template <class Stage>
  FA_INLINE static Value score_or_hide(const Stage& stage, Value s, const At<Math>& at) {
    return stage.visible(at) ? stage.score(s, at) : Value{} - kInfinity;
  }

 private:
  struct SoftCapOf {
    FA_INLINE SoftCap<Math> operator()(const Variant& variant) const { return {variant.to_argument}; }
  };
  struct ScaleAndBiasOf {
    FA_INLINE ScaleAndBias<Math, has_any(kFeatures, kAlibi)> operator()(const Variant& variant) const {
      return {variant.scale_log2, variant.slope_log2};
    }
  };
  struct FunctionOf {
    FA_INLINE auto operator()(const Variant& variant) const { return variant.user_stage(); }
  };
  template <class Element>
  struct BiasOf {
    FA_INLINE AddBias<Element> operator()(const Variant& variant) const { return {variant.bias}; }
  };
};

}  // namespace fa
