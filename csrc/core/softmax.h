// The per-row arithmetic of the online softmax. Maxima and offsets are in log2 units; an LSE is a natural logarithm.
#pragma once

#include "core/problem.h"
#include "core/util/scalar_math.h"

namespace fa {

// Lazy rescaling: a row may keep a stale maximum until a score exceeds it by this much, which saves most rescaling of
// the output. P then reaches 2^8, well inside fp16.
constexpr float kStaleMaximumLimit = 8.f;

// exp2(fma(s, scale, -offset)) keeps the rounding error of offset = maximum * scale in its argument. Past this
// offset the error could overflow P, and a kernel must subtract the maximum before it scales.
constexpr float kFusedOffsetLimit = 0x1p20f;

// What to subtract from a row's scores: a row that has seen no key yet must not compute -inf - -inf.
FA_INLINE float offset_for(float maximum) { return maximum == -kInfinity ? 0.f : maximum; }

struct RowResult {
  float out_scale;  // for the accumulated P V
  float lse;
};

// Ends the rows of one (sequence, query head): normalisation, the sink, V's descale and dropout's scale.
struct RowFinisher {
  float sink;  // -inf: none
  float value_scale;

  RowFinisher() = default;
  FA_INLINE RowFinisher(const Problem& problem, int sequence, int head)
      : sink(problem.sink.get(sequence, head, -kInfinity)), value_scale(problem.dropout.keep_scale) {
    if (problem.v_descale.data) value_scale *= problem.v_descale.get(sequence, head / problem.group_size(), 1.f);
  }

  // `sum` adds up exp2(score - offset) over the visible keys, dropped ones too; `offset` is ignored if there were none.
  FA_INLINE RowResult operator()(float offset, float sum) const {
    if (sum == 0.f) return {0.f, sink};
    if (sink == -kInfinity) return {value_scale * fast_reciprocal(sum), (offset + fast_log2(sum)) * kLn2};
    const float top = max_of(offset, sink * kLog2e);
    const float rescale = fast_exp2(offset - top);
    const float total = sum * rescale + fast_exp2(sink * kLog2e - top);
    return {value_scale * rescale * fast_reciprocal(total), (top + fast_log2(total)) * kLn2};
  }
};

// What the backward subtracts from a row's scores. Either infinity marks a row without keys, whose P is 0.
FA_INLINE float backward_offset(float lse) {
  // The scores saturate too, under a bias of the most negative finite number.
  return lse == -kInfinity ? kInfinity : max_of(lse * kLog2e, -kLargestFloat);
}

// A probability from score - backward_offset(lse). For huge scores, the LSE's rounding could push it far past 1.
FA_INLINE float probability(float exponent) {
#if defined(__CUDA_ARCH__)
  asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(exponent));
  return fast_exp2(exponent);
#else
  return fast_exp2(exponent > 0.f ? 0.f : exponent);
#endif
}

}  // namespace fa
