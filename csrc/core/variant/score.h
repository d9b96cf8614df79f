// From a product q.k to a score, and back for the gradient. Scores are in log2 units, ready for exp2.
#pragma once

#include "core/problem.h"
#include "core/util/scalar_math.h"

namespace fa {

// score = (capped() ? cap(squash(product)) : scale(product)) + bias(distance). The steps are separate so that a kernel
// can branch once per tile on the features in use.
struct ScoreTransform {
  float product_scale;  // to log2 units, or to the argument of tanh when capped
  float cap_log2;       // 0: no soft cap
  float slope_log2;     // 0: no ALiBi

  ScoreTransform() = default;
  FA_INLINE ScoreTransform(const Problem& problem, int sequence, int head)
      : product_scale(problem.scale * (problem.softcap > 0.f ? fast_reciprocal(problem.softcap) : kLog2e)),
        cap_log2(problem.softcap * kLog2e),
        slope_log2(problem.alibi_slopes.get(sequence, head, 0.f) * kLog2e) {
    if (problem.q_descale.data || problem.k_descale.data) {
      const int head_k = head / problem.group_size();
      product_scale *= problem.q_descale.get(sequence, head_k, 1.f) * problem.k_descale.get(sequence, head_k, 1.f);
      // A tensor of zeros may come with a descale of zero, which must not turn a masked score into NaN.
      if (product_scale == 0.f) product_scale = 0x1p-126f;
    }
  }

  FA_INLINE bool capped() const { return cap_log2 > 0.f; }
  FA_INLINE bool biased() const { return slope_log2 != 0.f; }

  FA_INLINE float scale(float product) const { return product * product_scale; }
  FA_INLINE float squash(float product) const { return fast_tanh(product * product_scale); }
  FA_INLINE float cap(float squashed) const { return squashed * cap_log2; }
  // The factor that the soft cap adds to dS, beside the softmax scale.
  FA_INLINE static float cap_derivative(float squashed) { return 1.f - squashed * squashed; }
  // distance = key - (query + Mask::diagonal()), in either sign.
  FA_INLINE float bias(float distance) const { return -slope_log2 * magnitude(distance); }

  FA_INLINE float operator()(float product, int distance) const {
    return (capped() ? cap(squash(product)) : scale(product)) + bias(static_cast<float>(distance));
  }
};

}  // namespace fa
