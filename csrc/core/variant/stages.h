// The functors that change a score between Q K^T and the softmax. Each has:
//
//   score(s, at)         the new value of s
//   gradient(ds, s, at)  ds times the derivative of score(s, at)
//   visible(at)          false to hide the score
//   kKeysMayBeCentered   whether adding a constant to a whole row of s leaves the softmax as it was. The 8-bit kernels
//                        then subtract K's mean before they round it.
//
// `Math` gives the numbers' types: scalars on a GPU, and vectors on the CPU.
#pragma once

#include "core/util/scalar_math.h"

namespace fa {

struct ScalarMath {
  using Value = float;
  using Index = int;

  FA_INLINE static float to_value(int index) { return static_cast<float>(index); }
  FA_INLINE static float tanh(float x) { return fast_tanh(x); }
  FA_INLINE static float abs(float x) { return magnitude(x); }
};

// Where a score lies. The compiler drops whatever no stage reads.
template <class Math = ScalarMath>
struct At {
  using Index = typename Math::Index;

  int sequence;
  Index head, query, key;
  typename Math::Value distance;  // of the key from the query's diagonal

  // `diagonal` is Mask::diagonal().
  FA_INLINE static At of(int sequence, Index head, Index query, Index key, int diagonal) {
    return {sequence, head, query, key, Math::to_value(key - query - diagonal)};
  }
  // With constant steps this costs one addition, where of() would convert an integer for every score.
  FA_INLINE At moved(int queries, int keys) const {
    return {sequence, head, query + queries, key + keys, distance + static_cast<float>(keys - queries)};
  }
};

template <class Math>
struct SoftCap {
  using Value = typename Math::Value;
  static constexpr bool kKeysMayBeCentered = false;

  float to_argument;  // scale / cap

  // The cap itself is a factor that a later stage, or the exponential, takes along.
  FA_INLINE Value score(Value s, const At<Math>&) const { return Math::tanh(s * to_argument); }
  FA_INLINE Value gradient(Value ds, Value s, const At<Math>& at) const {
    const Value squashed = score(s, at);
    return ds * (1.f - squashed * squashed);
  }
  FA_INLINE bool visible(const At<Math>&) const { return true; }
};

// Scales a score to log2 units, and with kBiased adds ALiBi's bias. The kernels apply the scale's derivative to dQ and
// dK, which are far fewer numbers than the scores.
template <class Math, bool kBiased>
struct ScaleAndBias {
  using Value = typename Math::Value;
  static constexpr bool kKeysMayBeCentered = true;

  float scale_log2;
  Value slope_log2;

  FA_INLINE Value score(Value s, const At<Math>& at) const {
    if constexpr (kBiased) return s * scale_log2 - slope_log2 * Math::abs(at.distance);
    return s * scale_log2;
  }
  FA_INLINE Value gradient(Value ds, Value, const At<Math>&) const { return ds; }
  FA_INLINE bool visible(const At<Math>&) const { return true; }
};

}  // namespace fa
