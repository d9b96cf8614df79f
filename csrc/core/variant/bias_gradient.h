// The gradients of a float mask and of ALiBi's slopes, which the backward kernel that owns keys adds up as it goes.
//
// Both are sums of P (dP - delta): dS before the soft cap's derivative and the scale. The host clears the sums first,
// and afterwards rounds them into the gradients.
#pragma once

#include "core/softmax.h"
#include "core/variant/variant.h"

#if !defined(FA_SCORE_FUNCTION_LEARNS)
#define FA_SCORE_FUNCTION_LEARNS false
#endif

namespace fa {

// In on_demand/gpu_gradients.h.
template <class ForEachScore>
FA_INLINE void add_captured_gradients(const Problem& problem, int sequence, int head, ForEachScore for_each_score);

// A slope's sum is spread over so many elements, so that a warp's additions do not queue for one.
constexpr int kSlopeSums = 32;

FA_INLINE void add_atomically(float* sum, float term) {
#if defined(__CUDA_ARCH__)
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(term));
#elif defined(__HIP_DEVICE_COMPILE__)
  __builtin_amdgcn_global_atomic_fadd_f32((__attribute__((address_space(1))) float*)sum, term);
#else
  *sum += term;
#endif
}

// Adds the nearest integer.
FA_INLINE void add_atomically(int64_t* sum, float term) {
#if defined(__CUDA_ARCH__)
  asm volatile("{.reg .s64 whole; cvt.rni.s64.f32 whole, %1; red.global.add.u64 [%0], whole;}" ::"l"(sum), "f"(term));
#else
  __atomic_fetch_add(sum, static_cast<int64_t>(__builtin_rintf(term)), __ATOMIC_RELAXED);
#endif
}

// for_each_term(add) must call add(element, term) for each of a thread's terms. There is one branch for them all.
template <class ForEachTerm>
FA_INLINE void add_terms(const GradientSums& sums, int sequence, int head, ForEachTerm for_each_term) {
  const int64_t origin = sequence * sums.batch_stride + head * sums.head_stride;
  if (sums.type == SumType::kFp32) {
    float* elements = static_cast<float*>(sums.data) + origin;
    for_each_term([&](uint64_t element, float term) FA_INLINE_LAMBDA { add_atomically(elements + element, term); });
  } else if (sums.type == SumType::kFixed) {
    int64_t* elements = static_cast<int64_t*>(sums.data) + origin;
    const float per_unit = sums.fixed->per_unit;
#if defined(__HIP_DEVICE_COMPILE__)
    asm volatile("" : : "v"(per_unit));  // Waits here. Otherwise a main loop would, for every load that it has made.
#endif
    float poison = 0.f;
    for_each_term([&](uint64_t element, float term) FA_INLINE_LAMBDA {
      poison += term * 0.f;
      add_atomically(elements + element, term * per_unit);
    });
    if (poison != 0.f) sums.fixed->overflowed = 1;
  } else {
    uint16_t* elements = static_cast<uint16_t*>(sums.data) + origin;
    for_each_term([&](uint64_t element, float term) FA_INLINE_LAMBDA {
      elements[element] = sums.type == SumType::kBf16 ? narrow<DType::kBf16>(term) : narrow<DType::kFp16>(term);
    });
  }
}

template <Features kFeatures>
FA_INLINE bool wants_bias_gradients(const Problem& problem) {
  if (has_all(kFeatures, kScoreFunction | kBiasGradient)) return true;
  return has_any(kFeatures, kBiasGradient) && (problem.bias_gradient.data || problem.slope_gradient.data);
}

// for_each_score(visit) must call visit(g, at, s) for each of a thread's scores of one (sequence, query head), where g
// is P (dP - delta), and 0 if the score is hidden. Without a soft cap, g is the kernel's own dS. s is q.k, before any
// stage, which only a score function reads.
template <class ForEachScore>
FA_INLINE void add_bias_gradients(const Problem& problem, int sequence, int head, ForEachScore for_each_score) {
  if constexpr (FA_SCORE_FUNCTION_LEARNS) return add_captured_gradients(problem, sequence, head, for_each_score);
  if (const GradientSums& sums = problem.bias_gradient; sums.data) {
    add_terms(sums, sequence, head, [&](auto add) FA_INLINE_LAMBDA {
      for_each_score([&](float g, const At<>& at, auto...) FA_INLINE_LAMBDA {
        const uint32_t query = at.query, key = at.key;
        if (g != 0.f && at.query < problem.mask.queries && at.key < problem.mask.columns) {
          add(uint64_t{query} * sums.query_stride + uint64_t{key} * sums.key_stride, g);
        }
      });
    });
  }
  if (problem.slope_gradient.data) {
    float sum = 0.f;
    uint32_t place = 0;
    for_each_score([&](float g, const At<>& at, auto...) FA_INLINE_LAMBDA {
      sum -= g * magnitude(at.distance);
      place = at.key + 4 * at.query;
    });
    add_terms(problem.slope_gradient, sequence, head, [&](auto add) FA_INLINE_LAMBDA { add(place % kSlopeSums, sum); });
  }
}

}  // namespace fa
