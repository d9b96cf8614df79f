// Masks, variants and dropout for the backward pass, whose lanes hold keys or queries.
#pragma once

#include "amd/cdna/backward/config.hpp"
#include "core/dropout.h"
#include "core/softmax.h"
#include "core/variant/bias_gradient.h"

namespace fa::cdna {

// Which of a lane's 16 scores dropout keeps. They lie in four patches, each shared by four lanes: every lane draws one
// patch and tells the others, so Philox runs once for 16 scores.
template <bool kOwnsKeys>
class KeptScores {
 public:
  // The wave's first own row and the step's first streamed row are multiples of 16.
  FA_DEVICE void draw(const DropoutStream& stream, int first_own, int first) {
    uint32_t lane = lane_index();
    refresh(lane);
    const uint32_t own = first_own + lane % 32, own_slot = slot_of(lane);
    const uint32_t streamed = patch_of(first) + own_slot / 2 * 4 + lane / 32 * 2 + own_slot % 2;
    const PhiloxWords drawn = kOwnsKeys ? stream.draw(streamed, patch_of(own)) : stream.draw(patch_of(own), streamed);
    uint32_t patch_bits = 0;  // four for each own row
    unrolled<16>([&](int done) FA_LAMBDA {
      const int bit = 15 - done;
      const int query_slot = kOwnsKeys ? bit % 4 : bit / 4, key_slot = kOwnsKeys ? bit / 4 : bit % 4;
      patch_bits += patch_bits + stream.keeps(drawn.word[query_slot], key_slot);
    });
    bits_ = 0;
    unrolled<4>([&](int patch) FA_LAMBDA {
      bits_ |= (from_lane(patch_bits, (lane & ~9u) + patch % 2 + patch / 2 * 8) >> 4 * own_slot & 15) << 4 * patch;
    });
  }

  // The value, or 0 if this element's score is dropped. Before any draw, all are kept.
  FA_DEVICE float kept(float value, int element) const {
    const int row = accumulator_row(element), bit = 4 * (element / 8 * 2 + patch_of(row) % 2) + slot_of(row);
    return bit_cast<float>(bit_cast<uint32_t>(value) & __builtin_amdgcn_sbfe(bits_, bit, 1));
  }

 private:
  uint32_t bits_ = ~0u;
};

// For one (sequence, query head). A plain kernel's GEMMs start from the rows' terms, so a usual step has nothing to
// do here: P = exp2(exponent_scale() * S). In other kernels they start from zero, and go through transform().
template <class Traits>
class BackwardModifier {
  static constexpr bool kOwnsKeys = Traits::kOwnsKeys, kPlain = !modifies_scores(Traits::kFeatures);
  static constexpr bool kMayDrop = has_any(Traits::kFeatures, kDropout);
  // Read as zeros, subnormal fp16 probabilities would take all of dV with them from about 16,000 keys on.
  static constexpr float kLift = needs_lift(Traits::kDType) ? 0x1p14f : 1.f;

 public:
  // S comes in units of `score_unit`.
  FA_DEVICE BackwardModifier(const Problem& problem, const Sequence& sequence, int head, int first_own,
                             float score_unit = 1.f)
      : variant_(problem, sequence.index, head),
        layout_(Mask(problem.window, sequence), sequence.index, head, first_own + lane_column(), first_own, kMfmaRows),
        first_own_(first_own),
        sums_bias_gradients_(wants_bias_gradients<Traits::kFeatures>(problem)),
        drops_(kMayDrop && problem.dropout.rng_state),
        keep_scale_(problem.dropout.keep_scale) {
    variant_.scale_products(score_unit);
    exponent_scale_ = kPlain ? uniform(variant_.exponent_scale()) : 1.f;
    term_limit_ = uniform(kFusedOffsetLimit * fast_reciprocal(exponent_scale_));
    // Loaded values move to scalar registers now, or the main loop would wait for them, and so for every load.
    if (!kPlain) variant_.slope_log2 = uniform(variant_.slope_log2);
    if (drops_) {
      dropout_ = DropoutStream(problem.dropout, sequence.index, head);
      dropout_.key_a = uniform(static_cast<int>(dropout_.key_a));
      dropout_.key_b = uniform(static_cast<int>(dropout_.key_b));
    }
  }

  FA_DEVICE float exponent_scale() const { return exponent_scale_; }
  FA_DEVICE float lse_factor() const { return -1.f / exponent_scale_; }

  // Whether a step needs bound_and_mask(): it meets the mask's edge, or has a score term whose rounding could push a
  // probability far past 1.
  FA_DEVICE bool needed(int first, float score_term) const {
    const bool inside = unmasked(first);
    return any_lane(!(magnitude(score_term) <= (inside ? term_limit_ : -1.f)));
  }
  FA_DEVICE bool unmasked(int first) const { return !layout_.masking.needed(first); }

  FA_DEVICE void apply_mask(Accumulator& exponents, int first) const { layout_.apply_mask(exponents, first); }
  FA_DEVICE void bound_and_mask(Accumulator& exponents, int first) const {
    unrolled<kAccumulatorSize>(
        [&](int element) FA_LAMBDA { exponents[element] = exponents[element] > 0.f ? 0.f : exponents[element]; });
    apply_mask(exponents, first);
  }

  // Makes exponents of S, and of dP what P must be multiplied by to give dS. Returns dP - delta, which lacks the
  // variant's derivative. The terms come from functions, so that they take registers only when they are needed. GEMMs
  // of quantized operands come with their units.
  FA_DEVICE Accumulator transform(Accumulator& scores, Accumulator& dp, int first, const auto& masks, auto score_terms,
                                  auto dp_terms, float score_unit = 1.f, float dp_unit = 1.f) {
    if (drops_) {
      kept_.draw(dropout_, first_own_, first);
      unrolled<kAccumulatorSize>([&](int element)
                                     FA_LAMBDA { dp[element] = kept_.kept(dp[element] * keep_scale_, element); });
    }
    multiply_add(dp, dp_unit, dp_terms());
    const Accumulator dp_less_delta = dp;
    auto variant = variant_;
    variant.scale_products(score_unit);
    // Without a bias, a scale of either sign waits for the LSE's multiply-add, and ALiBi follows that.
    const bool alibi_last = variant.uses(kAlibi) && !variant.uses(kBias);
    if (!variant.uses(kBias)) variant.used &= kSoftCap;
    layout_.before_bias(variant).template apply_with_gradient</*kWithBias=*/false>([&](auto visit) FA_LAMBDA {
      layout_.for_each_score(first, [&](int element, const At<>& at) FA_LAMBDA {
        float s = scores[element], ds = dp[element];
        visit(s, ds, at);
        scores[element] = s;
        dp[element] = ds;
      });
    });
    layout_.add_bias(variant, masks, scores, first, layout_.bias_factor(variant));
    multiply_add(scores, variant.exponent_scale(), score_terms());
    if (alibi_last) {
      const ScaleAndBias<ScalarMath, true> alibi{1.f, variant.slope_log2};
      layout_.visitor(scores, first)([&](float& s, const At<>& at) FA_LAMBDA { s = alibi.score(s, at); });
    }
    return dp_less_delta;
  }

  // All of the above for a step of a 16-bit kernel, which also requests the next step's masks. The units are those in
  // which S and dP come.
  FA_DEVICE void apply(Accumulator& scores, Accumulator& dp, int first, auto& masks, auto& statistics,
                       float some_score_term, float score_unit, float dp_unit) {
    const Accumulator products = scores;
    Accumulator dp_less_delta;
    if constexpr (!kPlain) {
      dp_less_delta = transform(
          scores, dp, first, masks, [&]() FA_LAMBDA { return statistics.score_terms(); },
          [&]() FA_LAMBDA { return statistics.dp_terms(); });
    }
    if (masks.partial()) masks.hide(scores);
    if (__builtin_expect(needed(first, some_score_term), false)) bound_and_mask(scores, first);
    if constexpr (Traits::kSumsBiasGradients) {
      if (__builtin_expect(sums_bias_gradients_, false))
        add_bias_gradients(first, products * score_unit, scores, dp_less_delta * dp_unit);
    }
    masks.request();
  }

  // For a wave whose scores another wave has too.
  FA_DEVICE void skip_bias_gradients() { sums_bias_gradients_ = false; }

  FA_DEVICE bool drops() const { return drops_; }
  // What a probability adds to dV, less dv_factor().
  FA_DEVICE float p_for_dv(float probability, int element) const {
    return (kMayDrop ? kept_.kept(probability, element) : probability) * kLift;
  }
  FA_DEVICE static float dv_factor(const Problem& problem) { return problem.dropout.keep_scale / kLift; }

 private:
  // The gradients of a float mask and of the slopes. The exponents have been masked.
  FA_DEVICE void add_bias_gradients(int first, const Accumulator& products, const Accumulator& exponents,
                                    Accumulator dp_less_delta) const {
    const Problem& problem = reread_first_parameter<BackwardCall>().problem;
    unrolled<kAccumulatorSize>([&](int element) FA_LAMBDA {
      const float p = fast_exp2(exponents[element]);
      dp_less_delta[element] = p == 0.f ? 0.f : p * dp_less_delta[element];
    });
    fa::add_bias_gradients(problem, layout_.sequence(), layout_.head(), [&](auto visit) FA_LAMBDA {
      layout_.template for_each_score<true>(
          first, [&](int element, const At<>& at) FA_LAMBDA { visit(dp_less_delta[element], at, products[element]); });
    });
  }

  // Element by element: a packed instruction would name a neighbouring register, and wait for any load into it.
  FA_DEVICE static void multiply_add(Accumulator& values, float factor, const Accumulator& terms) {
    unrolled<kAccumulatorSize>([&](int element)
                                   FA_LAMBDA { values[element] = values[element] * factor + terms[element]; });
  }

  Variant<Traits::kFeatures> variant_;
  ScoreLayout<kOwnsKeys ? Streams::kQueries : Streams::kKeys> layout_;
  float exponent_scale_, term_limit_;
  int first_own_;
  bool sums_bias_gradients_, drops_;
  float keep_scale_;
  union {
    DropoutStream dropout_;  // only when drops_
  };
  KeptScores<kOwnsKeys> kept_;
};

}  // namespace fa::cdna
