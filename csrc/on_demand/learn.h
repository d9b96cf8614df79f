// The gradients of a score function's captured tensors.
//
// Each score adds a term to every element that it read. An atomic addition for each would take many times as long as
// attention, and far from the diagonal a whole tile usually reads one element. So terms are first summed in registers.
#pragma once

#include "core/variant/bias_gradient.h"
#include "on_demand/operations.h"

namespace fa::score {

FA_INLINE void add_term(const Sums& sums, uint32_t element, float term) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  add_atomically(sums.data + ((blockIdx.x & sums.last_copy) * sums.elements + element), term);
#else
  static uint32_t threads = 0;
  thread_local const uint32_t thread = __atomic_fetch_add(&threads, 1, __ATOMIC_RELAXED);
  float* sum = sums.data + ((thread & sums.last_copy) * sums.elements + element);
  float before, after;
  __atomic_load(sum, &before, __ATOMIC_RELAXED);
  do {
    after = before + term;
  } while (!__atomic_compare_exchange(sum, &before, &after, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
#endif
}

// Adds once for each run of terms that go to one element.
template <class ForEachTerm>
FA_INLINE void add_runs(const Sums& sums, ForEachTerm for_each_term) {
  uint32_t current = 0;
  float sum = 0.f;
  for_each_term([&](uint32_t element, float term) FA_INLINE_LAMBDA {
    if (element != current && sum != 0.f) add_term(sums, current, sum);
    sum = element != current ? term : sum + term;
    current = element;
  });
  if (sum != 0.f) add_term(sums, current, sum);
}

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)

// Among 32 lanes: a warp, or half of a CDNA wave.
template <class Word>
FA_INLINE Word from_lane_xor(Word word, int distance) {
#if defined(__CUDA_ARCH__)
  return __shfl_xor_sync(0xffffffffu, word, distance);
#else
  return __shfl_xor(word, distance, 32);
#endif
}

FA_INLINE bool in_every_lane(bool condition) {
#if defined(__CUDA_ARCH__)
  return __ballot_sync(0xffffffffu, !condition) == 0;
#else
  return __ballot(!condition) == 0;
#endif
}

// Adds once for the warp if all of its terms go to one element. The whole warp takes part.
template <class ForEachTerm>
FA_INLINE void add_tile(const Sums& sums, ForEachTerm for_each_term) {
  uint32_t some_bits = 0, all_bits = ~0u;
  float sum = 0.f;
  for_each_term([&](uint32_t element, float term) FA_INLINE_LAMBDA {
    some_bits |= element;
    all_bits &= element;
    sum += term;
  });
  if (!in_every_lane(some_bits == all_bits)) return add_runs(sums, for_each_term);
  bool shared = true;
  float total = sum;
  for (int distance = 1; distance < 32; distance *= 2) {
    shared &= from_lane_xor(all_bits, distance) == all_bits;
    total += from_lane_xor(total, distance);
  }
  if (in_every_lane(shared)) sum = threadIdx.x % 32 == 0 ? total : 0.f;
  if (sum != 0.f) add_term(sums, all_bits, sum);
}

#else

template <class ForEachTerm>
FA_INLINE void add_tile(const Sums& sums, ForEachTerm for_each_term) {
  add_runs(sums, for_each_term);
}

#endif

// for_each_score(visit) must call visit(function, g, s, query, key), where g is P (dP - delta) and s the product. A
// site is a place where the function reads a learned tensor; one that reads a vector has too many terms to keep.
template <class Function, int kSite = 0, class ForEachScore>
FA_INLINE void learn(const Function& any, ForEachScore for_each_score) {
  if constexpr (kSite < Function::kSites) {
    const std::integral_constant<int, kSite> site;
    const auto for_each_term = [&](auto add) FA_INLINE_LAMBDA {
      for_each_score([&](const Function& function, float g, float s, int query, int key)
                         FA_INLINE_LAMBDA { function.terms(site, g, s, query, key, add); });
    };
    if constexpr (Function::reads_vector(site)) {
      add_runs(any.sums(site), for_each_term);
    } else {
      add_tile(any.sums(site), for_each_term);
    }
    learn<Function, kSite + 1>(any, for_each_score);
  }
}

}  // namespace fa::score
